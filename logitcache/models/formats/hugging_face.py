"""Image classifiers and backbones in the format of Hugging Face transformers."""

import inspect
import logging
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from logitcache.errors import ConfigError, LogitcacheError, first_line, missing_extra, some
from logitcache.models import sigmoids
from logitcache.models.formats import hugging_face_clips
from logitcache.models.formats.image_processor import Preprocessing
from logitcache.models.model import Model
from logitcache.models.output_kinds import FEATURES


class Network(nn.Module):
    """Gives the logits of a classifier, or the pooled embedding of a backbone."""

    channel_order: Tensor | None

    def __init__(self, network: Any, classifies: bool, bgr: bool = False) -> None:
        super().__init__()
        self.network = network
        self._classifies = classifies
        # As a buffer, the order is part of the weights' fingerprint.
        self.register_buffer("channel_order", torch.tensor([2, 1, 0]) if bgr else None)
        resizes = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if resizes else {}

    def forward(self, images: Tensor) -> Tensor:
        if self.channel_order is not None:
            images = images.index_select(1, self.channel_order)
        outputs = self.network(pixel_values=images, **self._options)
        if self._classifies:
            return outputs.logits
        if (pooled := getattr(outputs, "pooler_output", None)) is not None:
            return pooled.flatten(1)
        tokens = getattr(outputs, "last_hidden_state", None)
        if tokens is None or tokens.ndim != 3:
            raise ConfigError(f"A {type(self.network).__name__} gives neither a pooled output nor tokens.")
        has_class_token = hasattr(getattr(self.network, "embeddings", None), "cls_token")
        return tokens[:, 0] if has_class_token else tokens.mean(1)


def source_of(name: str) -> tuple[str, str]:
    """The folder or repository of the model with this name, and its revision."""
    if not name.startswith("hf-hub:"):
        folder = Path(os.path.expanduser(name.removeprefix("local-dir:")))
        return str(folder if (folder / "config.json").is_file() else folder / "model"), "main"
    repository, _, revision = name.removeprefix("hf-hub:").partition("@")
    return repository, revision or "main"


def commit_of(name: str) -> str:
    """That of a published model which has been loaded."""
    import huggingface_hub

    repository, revision = source_of(name)
    config = huggingface_hub.hf_hub_download(repository, "config.json", revision=revision, local_files_only=True)
    return Path(config).parent.name


def from_pretrained(kind: str, model: Model, **options: Any) -> Any:
    """Another part of the folder or repository that the image tower came from."""
    import transformers

    source, revision = source_of(model.name)
    try:
        return getattr(transformers, kind).from_pretrained(
            source, revision=revision, trust_remote_code=False, **options
        )
    except Exception as error:  # transformers, the hub client and the network each have their own
        reason = " ".join(str(error).split())[:400].rstrip(".")  # the name of a missing library may be on any line
        raise LogitcacheError(f"transformers cannot load {model.name} with {kind}: {reason}.") from error


def load(source: str, revision: str | None, name: str) -> Model:
    """Loads from a folder or a hub name. Code that comes with a model is never run."""
    try:
        import transformers
    except ImportError:
        raise missing_extra("transformers", f"{name}, a transformers model,") from None
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)  # which tells of torchao's deprecated calls
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options: dict[str, Any] = {"revision": revision or "main", "trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(source, **options)
    except Exception as error:  # transformers, the hub client and the network each have their own
        raise LogitcacheError(f"transformers cannot load {name}: {first_line(error)}.") from error
    if hugging_face_clips.takes_clips(transformers, config):
        return hugging_face_clips.load(transformers, config, source, options, name)
    network, classifies = _network(transformers, config, source, options, name)
    config = network.config
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(source, **options)
    except Exception as error:  # transformers, the hub client and the network each have their own
        raise ConfigError(
            f"{name} has no image processor that transformers can load: {first_line(error)}. "
            "Put its preprocessor_config.json beside the model, with the processor's save_pretrained()."
        ) from error
    inputs = Preprocessing(processor, getattr(getattr(config, "vision_config", config), "num_channels", 3), name)
    names = [str(config.id2label[n]) for n in range(config.num_labels)] if classifies else []
    return Model(
        Network(network.float(), classifies, inputs.bgr),
        name,
        inputs.size,
        inputs.mean,
        inputs.std,
        classes=names if names and names[0] != "LABEL_0" else None,
        interpolation=inputs.interpolation,
        crop_pct=inputs.crop_pct,
        crop_mode=inputs.crop_mode,
        whole_image=inputs.whole_image if inputs.fixed_size else None,
        output=sigmoids.stated_by(config) if classifies else FEATURES,
    )


def _network(transformers: Any, config: Any, source: str, options: dict[str, Any], name: str) -> tuple[Any, bool]:
    """Returns the network, and whether it is a classifier."""

    def build(maker: Any) -> tuple[Any, list[str]]:
        network, report = maker.from_pretrained(source, output_loading_info=True, **options)
        return network, sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked"))

    try:
        if config.architectures:
            classifies = any("Classification" in kind for kind in config.architectures)
        else:  # then the weights decide, below
            classifies = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        network, missing = build(transformers.AutoModelForImageClassification if classifies else transformers.AutoModel)
        if classifies and missing and not config.architectures:
            classifies = False
            network, missing = build(transformers.AutoModel)
    except Exception as error:  # transformers, the hub client and the network each have their own
        raise LogitcacheError(f"transformers cannot load {name}: {first_line(error)}.") from error
    if random := [key for key in missing if classifies or not key.startswith("pooler.")]:
        raise ConfigError(f"{name} has no weights for {some(random, 3)}, which would stay random.")
    if classifies:
        return network, True
    network = getattr(network, "vision_model", network)  # the image tower of CLIP and its kin
    # ViT's pooler is a layer that published backbones leave untrained or out. Their embedding is the class token.
    if missing or hasattr(getattr(network, "pooler", None), "dense"):
        network.pooler = None
    if hasattr(network.config, "mask_ratio"):  # a masked autoencoder would hide patches at random
        network.config.mask_ratio = 0.0
    return network, False
