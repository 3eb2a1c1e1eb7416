"""The text side of a CLIP or SigLIP model. Its answers are kept on disk, so it is loaded only for new sentences."""

import contextlib
import functools
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from logitcache import console, files
from logitcache.errors import ConfigError, some
from logitcache.models import weights
from logitcache.models.formats.hugging_face import commit_of, from_pretrained, source_of
from logitcache.models.model import Model
from logitcache.remote.environment import spool_home

TEXTS_PER_BATCH = 64


class TextTower:
    def __init__(self, image_tower: Model, device: torch.device) -> None:
        self._tower, self._device = image_tower, device
        self._path = spool_home() / "prompts" / f"{_version(image_tower)}.pt"
        self._known: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError, KeyError):
            self._known = torch.load(io.BytesIO(files.unseal(self._path.read_bytes())["data"]), weights_only=True)
        if not self._known:
            whole = self._whole
            self._known = {
                "fingerprint": weights.fingerprint(whole),
                "projection": whole.visual_projection.weight.data if hasattr(whole, "visual_projection") else None,
                "width": whole.config.vision_config.hidden_size,
                "scale": float(whole.logit_scale.data.exp()),
                "bias": float(whole.logit_bias.data) if hasattr(whole, "logit_bias") else None,
                "texts": {},
            }
            self._keep()
        self.fingerprint: str = self._known["fingerprint"]
        """Of both towers."""
        self.projection: Tensor | None = self._known["projection"]
        self.width: int = self._known["width"] if self.projection is None else len(self.projection)
        self.scale: float = self._known["scale"]
        self.bias: float | None = self._known["bias"]
        """None for CLIP, which was trained with a softmax. SigLIP had a sigmoid for each pair."""

    def embed(self, texts: Sequence[str]) -> Tensor:
        """Normalised."""
        known, texts = self._known["texts"], [text.lower() for text in texts]  # both were trained on lower case
        if new := [text for text in dict.fromkeys(texts) if text not in known]:
            known |= zip(new, self._read(new))
            self._keep()
        return torch.stack([known[text] for text in texts])

    @functools.cached_property
    def _whole(self) -> Any:
        whole, report = from_pretrained("AutoModel", self._tower, output_loading_info=True)
        if report["missing_keys"]:
            raise ConfigError(f"{self._tower.name} has no weights for {some(sorted(report['missing_keys']), 3)}.")
        return whole.float().eval()

    @torch.no_grad()
    def _read(self, texts: list[str]) -> Tensor:
        whole, name, tokenizer = self._whole, self._tower.name, from_pretrained("AutoTokenizer", self._tower)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what transformers builds when the files are missing
            raise ConfigError(f"{name} has no tokenizer, so it cannot read class names. Add its tokenizer files.")
        limit = whole.config.text_config.max_position_embeddings
        for text, tokens in zip(texts, tokenizer(texts).input_ids):
            if len(tokens) > limit:
                raise ConfigError(f'{name} reads at most {limit} tokens, and "{text}" has {len(tokens)}. Shorten it.')
        # SigLIP was trained on text padded to the full length, with no mask, and reads its answer off the last place.
        full = whole.config.model_type == "siglip"
        padding = {"padding": "max_length", "max_length": limit} if full else {"padding": "longest"}
        whole.to(self._device)
        parts = []
        with console.Progress("reading the names", len(texts)) as progress:
            for start in range(0, len(texts), TEXTS_PER_BATCH):
                inputs = tokenizer(texts[start : start + TEXTS_PER_BATCH], return_tensors="pt", **padding)
                mask = None if full else inputs["attention_mask"].to(self._device)
                features = whole.get_text_features(input_ids=inputs["input_ids"].to(self._device), attention_mask=mask)
                parts.append(features.pooler_output.cpu())
                progress.advance(len(parts[-1]))
        return nn.functional.normalize(torch.cat(parts), dim=1)

    def _keep(self) -> None:
        torch.save(self._known, data := io.BytesIO())
        with contextlib.suppress(OSError):  # it only saves time
            files.write_atomic(self._path, files.seal({"data": data.getvalue()}))


def _version(tower: Model) -> str:
    """Changes whenever the model's files may have."""
    import transformers

    source, _ = source_of(tower.name)
    if Path(source).is_dir():
        stats = ((path.name, path.stat()) for path in sorted(Path(source).iterdir()) if path.is_file())
        state: Any = [
            str(Path(source).resolve()),
            *((name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats),
        ]
    else:
        state = [source, commit_of(tower.name)]
    return files.checksum(files.pack([transformers.__version__, state]))
