"""What the samples are, and how a model takes a clip of sound or video."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from logitcache.config.fields import Changeable, since_format_2
from logitcache.config.settings import Settings
from logitcache.errors import counted

Modality = Literal["image", "audio", "video"]
Seconds = Annotated[float, Field(ge=0.05, le=60)]
SampleRate = Annotated[int, Field(ge=500, le=500_000)]
Frames = Annotated[int, Field(ge=1, le=256)]
Decoding = Literal[1, 2]

DEFAULT_SECONDS = {"audio": 5.0, "video": 2.0}
DEFAULT_RATE = 16_000
DEFAULT_FRAMES = 8
DECODING: Decoding = 2


class ModalityConfig(Settings):
    modality: Modality = since_format_2("image")
    """The kind of files: `image`, or [`audio` or `video`](clips.md). Default: the cache's or the model's."""


class ClipDataConfig(ModalityConfig):
    clip_decoding: Decoding = DECODING
    """The [rules](clips.md#caches-and-runs-of-decoding-1) by which clips are read. A cache or a run keeps its own."""
    out_of_band: Changeable[Literal["stop", "ignore"]] = "stop"
    """What to do if the data's sound is too high or too low for the model's sample rate."""


class ClipInput(BaseModel):
    """A model either hears a clip, at `sample_rate`, or sees `frames` of it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    seconds: Seconds
    sample_rate: SampleRate | None = None
    frames: Frames | None = None
    whole: bool = False  # the module takes the waveform or all frames itself, and not a log-mel picture or one frame

    @property
    def samples(self) -> int:
        return round(self.seconds * (self.sample_rate or 0))

    def describe(self, size: tuple[int, int]) -> str:
        if self.frames:
            return f"{counted(self.frames, 'frame')} of {size[0]}x{size[1]} in {self.seconds:g} s"
        sound = f"{self.seconds:g} s of {self.sample_rate:,} Hz"
        return sound if self.whole else f"{sound} as {size[0]}x{size[1]} log-mel"
