"""Image classifiers and backbones in the format of Hugging Face transformers."""

import inspect
from typing import Any

from torch import Tensor, nn

from logitcache.errors import ConfigError, LogitcacheError, missing_extra, some
from logitcache.models.model import Model

_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


class Network(nn.Module):
    """Gives the logits of a classifier, or the pooled embedding of a backbone."""

    def __init__(self, network: Any, classifies: bool) -> None:
        super().__init__()
        self.network, self._classifies = network, classifies
        resizes = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if resizes else {}

    def forward(self, images: Tensor) -> Tensor:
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


def _network(transformers: Any, source: str, revision: str | None, name: str) -> tuple[Any, bool]:
    options = {"revision": revision or "main", "trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(source, **options)
        classifies = any("Classification" in kind for kind in config.architectures or ["Classification"])
        maker = transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
        network, report = maker.from_pretrained(source, output_loading_info=True, **options)
    except Exception as error:  # transformers, the hub client and the network each have their own
        raise LogitcacheError(f"transformers cannot load {name}: {str(error).strip().splitlines()[0]}") from error
    missing = sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked"))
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


def load(source: str, revision: str | None, name: str, preprocessing: dict[str, Any]) -> Model:
    """`source` is a folder or a hub name. Code that comes with a model is never run."""
    try:
        import transformers
    except ImportError:
        raise missing_extra("transformers", f"{name}, a transformers model,") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    network, classifies = _network(transformers, source, revision, name)
    headless = not classifies
    names = [] if headless else [str(network.config.id2label[n]) for n in range(network.config.num_labels)]
    mean, std = (0.0,) * 3, (1.0,) * 3
    if preprocessing.get("do_normalize", True):
        if "image_mean" not in preprocessing:
            raise ConfigError(f"{name} has no preprocessor_config.json that states its image_mean and image_std.")
        mean, std = (tuple(map(float, preprocessing[key])) for key in ("image_mean", "image_std"))  # type: ignore[assignment]
    size, crop_pct, crop_mode = _geometry(preprocessing)
    return Model(
        Network(network.float(), classifies),
        name,
        size,
        mean,
        std,
        classes=None if headless or names[0] == "LABEL_0" else names,
        interpolation=_RESAMPLING.get(preprocessing.get("resample", 2), "bicubic"),
        crop_pct=crop_pct,
        crop_mode=crop_mode,
        headless=headless,
    )


def _geometry(preprocessing: dict[str, Any]) -> tuple[tuple[int, int], float, str]:
    """The processor's resizing and cropping, in timm's terms."""

    def sides(size: Any) -> tuple[int, int]:
        if isinstance(size, int):
            return size, size
        return (size["height"], size["width"]) if "height" in size else (size["shortest_edge"],) * 2

    resized = preprocessing.get("size", 224)
    by_short_side = isinstance(resized, dict) and "shortest_edge" in resized
    if preprocessing.get("do_center_crop") and "crop_size" in preprocessing:
        size = sides(preprocessing["crop_size"])
        return size, size[0] / sides(resized)[0], "center" if by_short_side else "squash"
    if preprocessing.get("crop_pct") and sides(resized)[0] < 384:  # ConvNeXt's processor, which ResNet shares
        return sides(resized), preprocessing["crop_pct"], "center"
    return sides(resized), 1.0, "squash"
