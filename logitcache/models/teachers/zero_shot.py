"""Makes a classifier of a CLIP or SigLIP model, from the names of the classes alone."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from logitcache import console
from logitcache.cache.manifest import MAX_MANIFEST_BYTES, TeacherInfo
from logitcache.config.prompts import Prompts, refuse_negations
from logitcache.data.class_names import canonical
from logitcache.errors import ConfigError, LogitcacheError, some
from logitcache.models import loading, weights
from logitcache.models.formats import hugging_face
from logitcache.models.heads import CosineHead, HeadedBackbone
from logitcache.models.model import Model
from logitcache.models.output_kinds import SOFTMAX, TRAINED_SOFTMAX, OutputKind

FAMILIES = ("clip", "siglip")  # transformers' model types; SigLIP2 at a fixed size is a "siglip"
TEXTS_PER_BATCH = 64
# SigLIP's log-odds are those of one caption among tens of thousands, so a tag that is there gets under 1%. With this
# share of the model's own bias, the best threshold lies at 50% (docs/results.md). It changes no softmax.
TAG_BIAS = 0.63


class ZeroShot(HeadedBackbone):
    """`fingerprint` is that of both towers. With the prompts it identifies the head, whose rounding may vary."""

    only_ranks = False

    def __init__(self, backbone: nn.Module, head: CosineHead, prompts: Prompts, fingerprint: str) -> None:
        super().__init__(backbone, head)
        self.prompts = prompts
        self.fingerprint = fingerprint

    def identity(self) -> dict[str, Any]:
        """Its fields of a `TeacherInfo`."""
        rows = torch.cat([self.head.linear.weight, self.head.linear.bias[:, None]], 1).detach().cpu()
        return {"weights": self.fingerprint, "prompts": self.prompts, "head": rows.numpy().astype("<f4").tobytes()}

    def is_that_of(self, saved: TeacherInfo) -> bool:
        return saved.prompts == self.prompts and saved.weights == self.fingerprint

    @torch.no_grad()
    def restore_head(self, saved: TeacherInfo) -> None:
        layer = self.head.linear
        if len(saved.head) != 4 * layer.out_features * (layer.in_features + 1):
            raise ConfigError(f"The head that the cache holds does not fit {saved.name}.")
        rows = torch.from_numpy(np.frombuffer(saved.head, "<f4").astype(np.float32)).view(layer.out_features, -1)
        layer.weight.copy_(rows[:, :-1])
        layer.bias.copy_(rows[:, -1])


def from_pretrained(kind: str, model: Model, **options: Any) -> Any:
    """Another part of the folder or repository that the image tower came from."""
    import transformers

    spec, folder = loading.split_path(model.name)
    source, _, revision = (str(folder), "", "") if folder else spec.removeprefix("hf-hub:").partition("@")
    try:
        maker = getattr(transformers, kind)
        return maker.from_pretrained(source, revision=revision or "main", trust_remote_code=False, **options)
    except Exception as error:  # transformers, the hub client and the network each have their own
        reason = " ".join(str(error).split())[:400].rstrip(".")  # the name of a missing library may be on any line
        raise LogitcacheError(f"transformers cannot load {model.name} with {kind}: {reason}.") from error


def reads_text(model: Model) -> bool:
    """Whether it is the bare image tower of a text-image model."""
    if not model.headless or not isinstance(model.module, hugging_face.Network):
        return False
    return from_pretrained("AutoConfig", model).model_type in FAMILIES


def require_thresholds(model: Model, kind: OutputKind) -> None:
    if kind.multi_label and isinstance(model.module, ZeroShot) and model.module.only_ranks:
        raise ConfigError(
            f"{model.name} only ranks the names, and has no threshold from which one is a tag. Use a SigLIP model, "
            "such as hf-hub:google/siglip2-base-patch16-224, or train a model on labelled tags."
        )


def ask_for_names(model: Model) -> str:
    return f"{model.name} is a text-image model. Tell it your classes with --class-names a,b,c or --class-names FILE."


def takes_no_names(name: str) -> ConfigError:
    return ConfigError(
        f"--class-names needs a CLIP or SigLIP model in transformers' format, such as "
        f"hf-hub:google/siglip2-base-patch16-224, and {name} is none. To rename a classifier's classes use "
        "--class-map; to give a backbone a head, use `logitcache train -c probe`."
    )


def classifier(tower: Model, prompts: Prompts | None, device: torch.device, saved: TeacherInfo | None = None) -> Model:
    """The model itself if there are no prompts. A head that was saved for this very teacher is not made again."""
    if prompts is None:
        return tower
    if not reads_text(tower):
        raise takes_no_names(tower.name)
    if len(set(map(canonical, prompts.names))) < len(prompts.names):
        raise ConfigError(f"Two of the class names ({some(prompts.names)}) are spellings of one name.")
    whole, report = from_pretrained("AutoModel", tower, output_loading_info=True)
    if report["missing_keys"]:
        raise ConfigError(f"{tower.name} has no weights for {some(sorted(report['missing_keys']), 3)}.")
    whole = whole.float().eval()
    projection = whole.visual_projection.weight if hasattr(whole, "visual_projection") else None
    width = whole.config.vision_config.hidden_size if projection is None else len(projection)
    count = len(prompts.names)
    if 4 * count * width > MAX_MANIFEST_BYTES * 0.9:
        raise ConfigError(f"{count:,} class names are too many: a cache could not hold their head.")
    head = CosineHead(torch.zeros(count, width), torch.zeros(count), projection)
    module = ZeroShot(tower.module, head, prompts, weights.fingerprint(whole)).eval()
    if saved and module.is_that_of(saved):
        module.restore_head(saved)
    else:
        refuse_negations(prompts)
        console.say(f'{count:,} classes from their names: {some(prompts.names, 12)}; as in "{prompts.texts()[0][0]}"')
        with torch.no_grad():
            head.linear.weight.copy_(_class_embeddings(whole, tower, prompts, device) * whole.logit_scale.exp().cpu())
            head.linear.bias.fill_(TAG_BIAS * float(getattr(whole, "logit_bias", 0)))
    module.only_ranks = by_softmax = (
        whole.config.model_type == "clip"
    )  # SigLIP was trained with a sigmoid for each pair
    return replace(tower, module=module, classes=prompts.names, output=TRAINED_SOFTMAX if by_softmax else SOFTMAX)


def _class_embeddings(whole: Any, tower: Model, prompts: Prompts, device: torch.device) -> Tensor:
    """For each class, the normalised mean of its sentences' normalised embeddings."""
    tokenizer, by_class = from_pretrained("AutoTokenizer", tower), prompts.texts()
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what transformers builds when the files are missing
        raise ConfigError(f"{tower.name} has no tokenizer, so it cannot read class names. Add its tokenizer files.")
    texts = [text.lower() for own in by_class for text in own]  # both families were trained on lower case
    limit = whole.config.text_config.max_position_embeddings
    for text, tokens in zip(texts, tokenizer(texts).input_ids):
        if len(tokens) > limit:
            raise ConfigError(f'{tower.name} reads at most {limit} tokens, and "{text}" has {len(tokens)}. Shorten it.')
    # SigLIP was trained on text padded to the full length, with no mask, and reads its answer off the last place.
    full = whole.config.model_type == "siglip"
    padding = {"padding": "max_length", "max_length": limit} if full else {"padding": "longest"}
    whole.to(device)
    parts = []
    with console.Progress("reading the names", len(texts)) as progress:
        for start in range(0, len(texts), TEXTS_PER_BATCH):
            inputs = tokenizer(texts[start : start + TEXTS_PER_BATCH], return_tensors="pt", **padding).to(device)
            mask = None if full else inputs["attention_mask"]
            features = whole.get_text_features(input_ids=inputs["input_ids"], attention_mask=mask)
            parts.append(getattr(features, "pooler_output", features).cpu())  # a bare tensor before transformers 5
            progress.advance(len(parts[-1]))
    units = nn.functional.normalize(torch.cat(parts), dim=1).split([len(own) for own in by_class])
    return nn.functional.normalize(torch.stack([own.mean(0) for own in units]), dim=1)
