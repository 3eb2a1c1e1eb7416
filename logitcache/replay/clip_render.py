"""The renderer of sound and video. It follows the same plan as that of images, and needs no torch either."""

import contextlib
from typing import BinaryIO

import cv2
import numpy as np

from logitcache.config.recipe import Recipe
from logitcache.data import samples
from logitcache.data.media import modalities, sound, streams, video
from logitcache.replay import clip_choices, render
from logitcache.replay.decoded import ImageReader, ImageRefs, stop_opencv_threads
from logitcache.replay.plan import Plan, ViewSpec, twin_seeds
from logitcache.replay.render import RenderTask

# The sound of a file up to this many clips long is decoded whole, and serves all its views. Of a longer file, each view
# decodes its own excerpt. The two differ by rounding, so this number is part of the cache format.
WHOLE_CLIPS = 3


def whole_samples(recipe: Recipe, rows: np.ndarray) -> np.ndarray:
    """The length of each file's sound if it is decoded whole, and else 0."""
    assert recipe.clip_seconds and recipe.decode_rate
    milliseconds = samples.milliseconds(rows)
    return np.where(
        milliseconds <= WHOLE_CLIPS * 1000 * recipe.clip_seconds, milliseconds * recipe.decode_rate // 1000, 0
    )


def frame_times(start: float, seconds: float, frames: int) -> np.ndarray:
    """The middles of equal parts of the clip."""
    return start + (np.arange(frames) + 0.5) * (seconds / frames)


def augment_sound(
    waveform: np.ndarray, rate: int, gain: float, shift: float, time_masks: np.ndarray, frequency_masks: np.ndarray
) -> np.ndarray:
    count = len(waveform)
    given, waveform, start = waveform, np.empty_like(waveform), round(shift * count) % count
    np.multiply(given[: count - start], np.float32(gain), out=waveform[start:])
    np.multiply(given[count - start :], np.float32(gain), out=waveform[:start])
    if np.ptp(frequency_masks, axis=1).any():
        hertz = 700 * ((1 + rate / 1400) ** frequency_masks - 1)  # the inverse of the mel scale
        length = cv2.getOptimalDFTSize(count)
        # It holds the mean, and then each frequency's real and imaginary part.
        spectrum = cv2.dft((waveform if length == count else sound.padded(waveform, length))[None])
        for low, high in np.rint(hertz * (length / rate)).astype(int).tolist():
            spectrum[0, max(2 * low - 1, 0) : max(2 * high - 1, 0)] = 0
        waveform = cv2.idft(spectrum, spectrum, cv2.DFT_SCALE | cv2.DFT_REAL_OUTPUT)[0, :count]
    for first, last in np.rint(time_masks * count).astype(int).tolist():
        waveform[first:last] = 0
    return waveform


class ClipRenderer(render.Renderer):
    def render(self, task: RenderTask, specs: tuple[ViewSpec, ...], outputs: list[np.ndarray]) -> None:
        stop_opencv_threads()
        plan, recipe, reader = task.plan, self.recipe, self.reader.requested(task.images)
        seen = {spec: spec.empty(len(plan.seeds)) for spec in specs if spec.frames}
        heard: dict[bool, list[np.ndarray]] = {spec.twin: [] for spec in specs if spec.samples}
        seeds = {twin: twin_seeds(plan.seeds) if twin else plan.seeds for twin in {spec.twin for spec in specs}}
        lengths = samples.milliseconds(task.images.rows)[plan.image]
        starts = {twin: clip_choices.starts(recipe, own, lengths) for twin, own in seeds.items()}
        sounds = {twin: clip_choices.choose_sound(recipe, seeds[twin]) for twin in heard}
        chosen = plan.choose(recipe, self.aspect, task.images.shapes, tuple(seen))
        steps = {spec: render.augment_arguments(each, spec.size) for spec, each in zip(seen, chosen)}
        assert recipe.clip_seconds and recipe.decode_rate
        for number in range(len(plan.positions)):
            clips = np.flatnonzero(plan.image == number).tolist()
            with contextlib.ExitStack() as stack:
                file = _Source(recipe, reader, task.images, number, stack)
                wanted = sorted(
                    (time, spec, clip, frame)
                    for spec in seen
                    for clip in clips
                    for frame, time in enumerate(frame_times(starts[spec.twin][clip], recipe.clip_seconds, spec.frames))
                )
                if wanted:  # one pass through the file serves all its clips
                    shape = tuple(task.images.shapes[number].tolist())
                    pictures = video.frames(file.opened(), [time for time, *_ in wanted], shape, recipe.clip_decoding)
                    for pixels, (_, spec, clip, frame) in zip(pictures, wanted):
                        render.augment(pixels, seen[spec][clip, frame], *steps[spec][clip])
                for twin, waveforms in heard.items():
                    for clip in clips:
                        excerpt = file.excerpt(starts[twin][clip])
                        waveforms.append(augment_sound(excerpt, recipe.decode_rate, *(v[clip] for v in sounds[twin])))
        for spec, out in zip(specs, outputs):
            if spec.frames:
                for frame in range(spec.frames):
                    render.mix(seen[spec][:, frame], plan, task.slots, out[:, frame])
            else:
                _mix_sound(heard[spec.twin], recipe.decode_rate, plan, task.slots, spec.rate, out)


def _mix_sound(
    waveforms: list[np.ndarray], rate: int, plan: Plan, slots: np.ndarray, wanted: int, out: np.ndarray
) -> None:
    """Every model gets the same mixed waveform, at its own rate."""
    for slot, own, other, ratio in zip(slots, plan.own, plan.other, plan.mixes.ratio.astype(np.float32)):
        mixed = waveforms[own] if ratio == 1 else ratio * waveforms[own] + (1 - ratio) * waveforms[other]
        out[slot] = mixed if rate == wanted else sound.padded(sound.resampled(mixed, rate, wanted), out.shape[1])


class _Source:
    """One file of a task. It is read only if something has to be decoded."""

    def __init__(
        self, recipe: Recipe, reader: ImageReader, refs: ImageRefs, number: int, stack: contextlib.ExitStack
    ) -> None:
        self._recipe = recipe
        self._reader = reader
        self._refs = refs
        self._number = number
        self._stack = stack
        self._file: BinaryIO | None = None
        self._whole: np.ndarray | None = None

    def opened(self) -> BinaryIO:
        if self._file is None:
            key, row = self._refs.keys[int(self._refs.positions[self._number])], self._refs.rows[self._number]
            self._file = self._stack.enter_context(streams.verified(self._reader.roots, key, row))
        return self._file

    def excerpt(self, start: float) -> np.ndarray:
        recipe = self._recipe
        seconds, rate = recipe.clip_seconds, recipe.decode_rate
        assert seconds and rate

        def read(start: float, seconds: float) -> np.ndarray:
            return modalities.excerpts(recipe.modality, self.opened(), [start], seconds, rate, recipe.clip_decoding)[0]

        if not (count := int(whole_samples(recipe, self._refs.rows[self._number]))):
            return read(start, seconds)
        if self._whole is None:
            self._whole = self._reader.cached(
                self._refs, self._number, (count,), np.float32, lambda: read(0, count / rate)
            )
        return sound.padded(self._whole[round(start * rate) :], round(seconds * rate))
