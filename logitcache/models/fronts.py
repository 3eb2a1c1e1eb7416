"""From a clip to what a module takes, on the model's device, and from its outputs back to one row for each clip."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

MEL_MEAN, MEL_STD = -4.0, 4.0  # about those of everyday sounds
MEL_FLOOR = 1e-5  # added to the power, so that silence has a logarithm
MEL_BANDS = 64
MEL_STEPS_PER_SECOND = 50


def mel_size(seconds: float) -> tuple[int, int]:
    """The default: bands by steps, in a width that a stock network's strides divide."""
    return MEL_BANDS, 32 * max(2, math.ceil(seconds * MEL_STEPS_PER_SECOND / 32))


def mel_filters(bands: int, window: int, rate: int) -> Tensor:
    """[bands, bins]: triangles of height 1, evenly spaced on the (HTK) mel scale from 0 Hz to half the rate."""
    edges = 700 * ((1 + rate / 1400) ** torch.linspace(0, 1, bands + 2, dtype=torch.float64)[:, None] - 1)
    hertz = torch.linspace(0, rate / 2, window // 2 + 1, dtype=torch.float64)
    rising = (hertz - edges[:-2]) / (edges[1:-1] - edges[:-2])
    falling = (edges[2:] - hertz) / (edges[2:] - edges[1:-1])
    return torch.minimum(rising, falling).clamp(min=0).float()


class LogMel(nn.Module):
    """Waveforms [..., samples] to normalised pictures [N, channels, bands, steps], the lowest band first."""

    window: Tensor
    filters: Tensor
    mean: Tensor
    std: Tensor

    def __init__(
        self, rate: int, samples: int, size: tuple[int, int], mean: Sequence[float], std: Sequence[float]
    ) -> None:
        super().__init__()
        bands, steps = size
        self.hop = math.ceil(samples / steps)
        # At least 25 ms; long enough for the steps to overlap, and for every band to hold a frequency.
        self.length = 1 << (max(rate // 40, 3 * self.hop // 2, 8 * bands) - 1).bit_length()
        spare = (steps - 1) * self.hop + self.length - samples
        self.padding = (spare // 2, spare - spare // 2)
        self.register_buffer("window", torch.hann_window(self.length), persistent=False)
        filters = mel_filters(bands, self.length, rate).repeat_interleave(2, 1)  # for the real and the imaginary part
        self.register_buffer("filters", filters.T.contiguous(), persistent=False)
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1), persistent=False)

    def forward(self, waveforms: Tensor) -> Tensor:
        with torch.autocast(waveforms.device.type, enabled=False):  # the powers span more than 16 bits hold
            padded = nn.functional.pad(waveforms.flatten(0, -2), self.padding)
            spectra = torch.stft(padded, self.length, self.hop, window=self.window, center=False, return_complex=True)
            parts = torch.view_as_real(spectra).transpose(1, 2).flatten(2)
            mel = (parts.square() @ self.filters).mT
            return ((mel + MEL_FLOOR).log()[:, None] - self.mean) / self.std


class Waveforms(nn.Module):
    """Waveforms [..., samples] to [N, samples]."""

    def forward(self, waveforms: Tensor) -> Tensor:
        return waveforms.flatten(0, -2)


class Frames(nn.Module):
    """uint8 [..., frames, 3, H, W] to normalised [N, frames, channels, H, W], or with every frame on its own."""

    def __init__(self, normalize: nn.Module, together: bool) -> None:
        super().__init__()
        self.normalize = normalize
        self.together = together

    def forward(self, clips: Tensor) -> Tensor:
        frames = self.normalize(clips.flatten(0, -4))
        return frames.unflatten(0, (-1, clips.shape[-4])) if self.together else frames


def pooled(outputs: Tensor, count: int) -> Tensor:
    """The mean over the frames or clips of each of `count` samples."""
    return outputs.unflatten(0, (count, -1)).mean(1)


class ClipNetwork(nn.Module):
    """Takes one clip of each sample, or several along a second axis."""

    def __init__(self, front: nn.Module, module: nn.Module) -> None:
        super().__init__()
        self.front = front
        self.module = module

    def forward(self, clips: Tensor) -> Tensor:
        return pooled(self.module(self.front(clips)).float(), clips.shape[0])
