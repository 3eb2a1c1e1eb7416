"""The augmentation and mixing settings that a cache freezes."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator

from logitcache.config.clips import (
    DEFAULT_RATE,
    ClipDataConfig,
    ClipInput,
    Decoding,
    ModalityConfig,
    SampleRate,
    Seconds,
)
from logitcache.config.fields import Probability, since_format_2
from logitcache.errors import ConfigError, suggestion

# A view draws an operation by its place here: the order is part of the cache format.
OPERATIONS = (
    "autocontrast", "equalize", "invert", "rotate", "posterize", "solarize", "solarize_add", "color", "contrast",
    "brightness", "sharpness", "shear_x", "shear_y", "translate_x", "translate_y",
)  # fmt: skip
LARGE_DATA = 100_000  # images. From here on a run is long enough for ImageNet's recipe, and needs no head start.
# `strong` is what the fields of `Recipe` default to.
STYLES: dict[str, dict[str, Any]] = {
    "strong": {},
    "mild": {
        "scale": (0.6, 1.0), "color_jitter": 0.2, "aa": None, "reprob": 0.0, "mixup": 0.4, "cutmix": 0.0,
        "mix_prob": 0.1,
    },
    "plain": {
        "scale": (1.0, 1.0), "ratio": (0.01, 100.0), "crop_pad": 0.0, "hflip": 0.0, "vflip": 0.0, "color_jitter": 0.0,
        "grayscale_prob": 0.0, "aa": None, "reprob": 0.0, "mixup": 0.0, "cutmix": 0.0, "gain_db": 0.0,
        "time_shift": 0.0, "time_mask": 0.0, "freq_mask": 0.0,
    },
}  # fmt: skip
SMALL_IMAGE_SIDE = 64
SMALL_IMAGE_RECIPE: dict[str, Any] = {
    "scale": (1.0, 1.0), "ratio": (1.0, 1.0), "crop_pad": 0.125, "color_jitter": 0.0, "aa": None, "reprob": 0.0,
}  # fmt: skip
BRIEF_SECONDS = 2.0  # a clip up to this long is one word or event, which a long circular shift would cut in two
BRIEF_SHIFT = 0.1
_CLIP_RECIPES: dict[str, dict[str, Any]] = {
    "audio": {"gain_db": 6.0, "time_shift": 0.5, "time_mask": 0.1, "freq_mask": 0.1},
    "video": {"gain_db": 6.0, "time_mask": 0.1, "freq_mask": 0.1, "scale": (0.35, 1.0)},
}
_CLIP_KEYS = ("clip_seconds", "decode_rate", "clip_decoding", "gain_db", "time_shift", "time_mask", "freq_mask")
# The keys that sound has no use for, at the values that say so.
_NO_PICTURE: dict[str, Any] = {
    "scale": (1.0, 1.0), "ratio": (1.0, 1.0), "crop_pad": 0.0, "hflip": 0.0, "vflip": 0.0, "color_jitter": 0.0,
    "grayscale_prob": 0.0, "aa": None, "aa_ops": OPERATIONS, "reprob": 0.0, "cutmix": 0.0, "mixup_switch_prob": 0.5,
    "decode_size": 256,
}  # fmt: skip


class DataFacts(NamedTuple):
    """What the defaults need to know of the data."""

    size: int  # the number of samples
    side: int  # the usual short side
    aspects: tuple[float, float]  # widths over heights, between which nearly all pictures lie
    seconds: float  # nearly all sounds or videos are at most this long

    @property
    def is_large(self) -> bool:
        return self.size >= LARGE_DATA


@dataclass(frozen=True)
class RandAugment:
    """timm's `rand-...` string, parsed."""

    magnitude: float = 10
    spread: float = 0
    ceiling: float = 10
    layers: int = 2
    probability: float = 0.5
    increasing: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        names = {"m": "magnitude", "mstd": "spread", "mmax": "ceiling", "n": "layers", "p": "probability"}
        head, *parts = text.split("-")
        matches = [re.fullmatch(r"(mstd|mmax|inc|m|n|p)(\d+\.?\d*|(?<=mstd)inf)", part) for part in parts]
        if head != "rand" or not all(matches):
            raise ValueError("Write RandAugment as timm does, e.g. rand-m9-mstd0.5-inc1 (m, mstd, mmax, n, p, inc)")
        given: dict[str, Any] = {names.get(m[1], "increasing"): float(m[2]) for m in matches if m}
        given.update(layers=int(given.get("layers", 2)), increasing=bool(given.get("increasing")))
        parsed = cls(**given)
        if parsed.layers > 8 or parsed.probability > 1 or parsed.ceiling > 30:
            raise ValueError("n is at most 8, p at most 1 and mmax at most 30")
        return parsed


class Recipe(ModalityConfig):
    scale: tuple[float, float] = (0.08, 1.0)
    """Range of the crop's share of the image's area."""
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    """Range of the crop's aspect ratio, relative to the view's. Default: widened to the pictures' own shapes."""
    crop_pad: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """Pad-and-crop: the largest shift as a share of the side, with mirrored borders. 0.125 is 4 pixels of 32."""
    hflip: Probability = 0.5
    """Probability of a left-right flip."""
    vflip: Probability = 0.0
    """Probability of an upside-down flip."""
    color_jitter: Probability = 0.0
    """Largest relative change of brightness, contrast and saturation."""
    grayscale_prob: Probability = 0.0
    """Probability of taking all colour out."""
    aa: str | None = "rand-m9-mstd0.5-inc1"
    """RandAugment, in timm's notation. `null` switches it off."""
    aa_ops: tuple[str, ...] = OPERATIONS
    """The operations that RandAugment draws from."""
    reprob: Probability = 0.25
    """Probability of erasing a box with noise."""
    mixup: Annotated[float, Field(ge=0, le=100)] = 0.8
    """Mixup's alpha. 0 switches it off."""
    cutmix: Annotated[float, Field(ge=0, le=100)] = 1.0
    """Cutmix's alpha. 0 switches it off."""
    mix_prob: Probability = 1.0
    """Probability that a view is mixed at all."""
    mixup_switch_prob: Probability = 0.5
    """Probability of cutmix rather than mixup, when both are on."""
    decode_size: Annotated[int, Field(ge=16)] = 256
    """Images are halved on decoding while their short side stays at least this long. Grows with views above 224."""
    block_epochs: Annotated[int, Field(ge=1, le=16)] = 4
    """Epochs for which mixing partners come from one group of eight; the upper limit of `views_per_decode`."""
    clip_seconds: Seconds | None = since_format_2(None)
    """The length of a view of sound or video. Default: the model's own, or the files', up to 5 (video: 2)."""
    decode_rate: SampleRate | None = since_format_2(None)
    """The rate at which sound is augmented and mixed. Default: the highest that the teacher hears, or 16,000."""
    clip_decoding: Decoding = since_format_2(1)
    gain_db: Annotated[float, Field(ge=0, le=40)] = since_format_2(0.0)
    """Largest change of a clip's loudness, up or down. Default for clips: 6."""
    time_shift: Annotated[float, Field(ge=0, le=0.5)] = since_format_2(0.0)
    """Largest circular shift of the sound, as a share of the clip. Default for sound files: 0.5; 0.1 up to 2 s."""
    time_mask: Annotated[float, Field(ge=0, le=0.5)] = since_format_2(0.0)
    """Largest share of the clip that each of two masks silences. Default for clips: 0.1."""
    freq_mask: Annotated[float, Field(ge=0, le=0.5)] = since_format_2(0.0)
    """Largest share of the mel scale that each of two masks filters out. Default for clips: 0.1."""

    @field_validator("scale", "ratio")
    @classmethod
    def _ordered(cls, pair: tuple[float, float], info: Any) -> tuple[float, float]:
        top = 1 if info.field_name == "scale" else 100
        if not 0 < pair[0] <= pair[1] <= top:
            raise ValueError(f"Give [low, high] with 0 < low <= high <= {top}")
        return pair

    @field_validator("aa", mode="before")
    @classmethod
    def _rand_augment(cls, text: Any) -> str | None:
        if not text or str(text).lower() in ("none", "off"):
            return None
        RandAugment.parse(str(text))
        return text

    @field_validator("aa_ops")
    @classmethod
    def _known_operations(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name not in OPERATIONS:
                raise ValueError(f"No operation '{name}'.{suggestion(name, OPERATIONS)} Known: {', '.join(OPERATIONS)}")
        return tuple(name for name in OPERATIONS if name in names)

    @property
    def is_plain(self) -> bool:
        """Whether every view of an image is the same: all of it, squashed to the view's shape."""
        return self.modality == "image" and dict(self) == dict(self.plain())

    def plain(self) -> Self:
        return self.model_copy(update=STYLES["plain"] | self._idle_values())

    def shows_whole(self, data: DataFacts, size: tuple[int, int]) -> bool:
        """Whether a view of this size can hold the whole of nearly any picture."""
        low, high = (aspect * size[0] / size[1] for aspect in data.aspects)
        return self.scale[1] == 1 and self.ratio[0] <= low and high <= self.ratio[1]

    def _idle_values(self) -> dict[str, Any]:
        if self.modality == "image":
            return {key: Recipe.model_fields[key].default for key in _CLIP_KEYS}
        return _NO_PICTURE if self.modality == "audio" else {}

    def in_use(self) -> dict[str, Any]:
        """The keys that this modality has a use for."""
        return self.model_dump(exclude=set(self._idle_values()))

    def label_changing(self) -> list[str]:
        """The active operations that can turn an image of one class into one of another."""
        flips = [name for name in ("hflip", "vflip", "grayscale_prob") if getattr(self, name)]
        return flips + [name for name in ("invert", "solarize", "solarize_add") if self.aa and name in self.aa_ops]


class RecipeConfig(ClipDataConfig, Recipe):
    """A recipe as the user gives it: some keys, and a style for the rest."""

    augment: Literal["auto", "plain", "mild", "strong"] = "auto"
    """The [style](defaults.md#views) of the recipe keys that are not set. `auto` goes by the data and the teacher."""

    def given_recipe(self) -> dict[str, Any]:
        """The recipe keys that were set, as opposed to left at their defaults."""
        return {key: getattr(self, key) for key in Recipe.model_fields if key in self.model_fields_set}

    def resolve_recipe(
        self,
        data: DataFacts,
        size: tuple[int, int],
        inherited: dict[str, Any] | None = None,
        clips: Sequence[ClipInput | None] = (),
    ) -> Recipe:
        """The keys that were set, over an inherited recipe, over the defaults for this data.

        `clips` say how the models take sound or video.
        """
        own = [clip for clip in clips if clip]
        values = self._defaults(data, size, own[0].seconds if own else math.inf)
        origin = inherited.get("modality", "image") if inherited else None
        suits = origin == self.modality or (origin, self.modality) == ("image", "video")
        if inherited and suits and self.augment != "plain":
            values |= inherited
        values["decode_size"] = max(values.get("decode_size", 256), min(size) * 8 // 7)
        values |= self._idle_values() | self.given_recipe()
        if own:
            rate = max(clip.sample_rate or 0 for clip in own) or DEFAULT_RATE
            values |= {"clip_seconds": own[0].seconds, "decode_rate": self.decode_rate or rate}
            values["clip_decoding"] = self.clip_decoding
        for key, idle in self._idle_values().items():
            if values[key] != idle:
                meant = "pictures, and the data is sound" if key in _NO_PICTURE else "clips (-c audio or -c video)"
                raise ConfigError(f"{key} is for {meant}. Leave it out.")
        return Recipe(**values)

    def _defaults(self, data: DataFacts, size: tuple[int, int], seconds: float) -> dict[str, Any]:
        if self.augment == "plain":
            return dict(STYLES["plain"])
        style = self.augment if self.augment != "auto" else "strong" if data.is_large else "mild"
        values = STYLES[style] | _CLIP_RECIPES.get(self.modality, {})
        if self.modality == "audio" and seconds <= BRIEF_SECONDS:
            values["time_shift"] = BRIEF_SHIFT
        if data.side <= SMALL_IMAGE_SIDE:
            values |= SMALL_IMAGE_RECIPE
        if self.augment != "strong":  # crops take the pictures' own shapes too, so that a view can show all of one
            usual = values.get("ratio", Recipe.model_fields["ratio"].default)
            low, high = (100 * aspect * size[0] / size[1] * factor for aspect, factor in zip(data.aspects, usual))
            values["ratio"] = (max(math.floor(low), 1) / 100, min(math.ceil(high), 10_000) / 100)
        return values
