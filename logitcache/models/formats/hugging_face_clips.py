"""Audio and video classifiers in the format of Hugging Face transformers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from logitcache.config.clips import DEFAULT_SECONDS, ClipInput
from logitcache.errors import ConfigError, LogitcacheError, first_line, some
from logitcache.models import fronts, sigmoids
from logitcache.models.formats.image_processor import Preprocessing
from logitcache.models.model import Model


class Hearing(nn.Module):
    """From waveforms to logits. The model's own feature extractor runs first, on the host."""

    def __init__(self, network: Any, extractor: Any) -> None:
        super().__init__()
        self.network = network
        self._extractor = extractor

    def _features(self, waveforms: Tensor) -> Any:
        with torch.autocast("cpu", enabled=False):
            rate = self._extractor.sampling_rate
            return self._extractor(list(waveforms.cpu().numpy()), sampling_rate=rate, return_tensors="pt")

    def hears_end_of(self, waveform: Tensor) -> bool:
        """Some extractors cut what is too long, and say nothing."""
        other = waveform.clone()
        other[:, -self._extractor.sampling_rate // 20 :] = 0
        features = self._features(torch.cat([waveform, other]))[self._extractor.model_input_names[0]]
        return not torch.equal(features[0], features[1])

    def forward(self, waveforms: Tensor) -> Tensor:
        return self.network(**self._features(waveforms).to(waveforms.device)).logits


class Seeing(nn.Module):
    """From normalised frames [B, frames, 3, H, W] to logits."""

    def __init__(self, network: Any, bgr: bool) -> None:
        super().__init__()
        self.network = network
        self._bgr = bgr

    def forward(self, frames: Tensor) -> Tensor:
        return self.network(frames.flip(2) if self._bgr else frames).logits


class _OneFrame:
    """A processor of videos, as one of images."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self.resample = getattr(processor, "resample", None)
        self.image_mean = getattr(processor, "image_mean", None)
        self.image_std = getattr(processor, "image_std", None)

    def __call__(self, images: Any, return_tensors: str) -> dict[str, Tensor]:
        (values,) = self._processor([np.array(images)] * 2, return_tensors=return_tensors).values()
        return {"pixel_values": values[:, 0]}


def takes_clips(transformers: Any, config: Any) -> bool:
    kinds = (transformers.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING, transformers.MODEL_FOR_VIDEO_CLASSIFICATION_MAPPING)
    return any(type(config) in kind for kind in kinds)


def load(transformers: Any, config: Any, source: str, options: dict[str, Any], name: str) -> Model:
    hears = type(config) in transformers.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING
    maker = transformers.AutoModelForAudioClassification if hears else transformers.AutoModelForVideoClassification
    try:
        network, report = maker.from_pretrained(source, output_loading_info=True, **options)
    except Exception as error:  # transformers, the hub client and the network each have their own
        raise LogitcacheError(f"transformers cannot load {name}: {first_line(error)}.") from error
    # The embedding of masked steps is used in training only.
    if random := sorted(key for key in report["missing_keys"] if not key.endswith(("_tracked", "masked_spec_embed"))):
        raise ConfigError(
            f"{name} is no {'audio' if hears else 'video'} classifier: it has no weights for {some(random, 3)}, "
            "which would stay random."
        )
    names = [str(config.id2label[n]) for n in range(config.num_labels)]
    about: dict[str, Any] = {
        "classes": None if names[0] == "LABEL_0" else names,
        "output": sigmoids.stated_by(config),
        "any_length": True,
    }
    if hears:
        extractor = _preprocessor([transformers.AutoFeatureExtractor], source, options, name)
        clip = ClipInput(seconds=DEFAULT_SECONDS["audio"], sample_rate=extractor.sampling_rate, whole=True)
        module = Hearing(network.float(), extractor)
        return Model(module, name, fronts.mel_size(clip.seconds), (0.0,), (1.0,), clip=clip, **about)
    processor = _preprocessor([transformers.AutoVideoProcessor, transformers.AutoImageProcessor], source, options, name)
    inputs = Preprocessing(_OneFrame(processor), 3, name)
    frames = getattr(config, "num_frames", None) or config.frames_per_clip
    return Model(
        Seeing(network.float(), inputs.bgr),
        name,
        inputs.size,
        inputs.mean,
        inputs.std,
        interpolation=inputs.interpolation,
        crop_pct=inputs.crop_pct,
        crop_mode=inputs.crop_mode,
        whole_image=inputs.whole_image if inputs.fixed_size else None,
        clip=ClipInput(seconds=DEFAULT_SECONDS["video"], frames=frames, whole=True),
        **about,
    )


def _preprocessor(makers: list[Any], source: str, options: dict[str, Any], name: str) -> Any:
    """Older video models have only an image processor, which takes a list of frames."""
    for maker in makers:
        try:
            return maker.from_pretrained(source, **options)
        except Exception as error:  # transformers, the hub client and the network each have their own
            reason = first_line(error)
    raise ConfigError(
        f"{name} has no preprocessor that transformers can load: {reason}. Put it beside the model, with its "
        "save_pretrained()."
    )
