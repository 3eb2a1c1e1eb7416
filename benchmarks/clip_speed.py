"""Clips per second of replay on one core, beside the decoder's own rate, for docs/results.md.

python benchmarks/clip_speed.py [--sounds FOLDER] [--photos FOLDER] [--files N]

The decoder's own rate is that of a plain loop over its library. For each clip it opens the file, seeks, decodes, and
converts what a model needs: mono at 16 kHz, or eight RGB frames. Replay also verifies the file's hash, augments, mixes
and batches, with the default recipe and with nothing kept in memory. Times are CPU seconds, the best of three.
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
import soundfile
import soxr
import torch
from PIL import Image, ImageOps

from logitcache.config.clips import DEFAULT_FRAMES, DEFAULT_RATE, DEFAULT_SECONDS, ClipInput
from logitcache.config.commands import SaveConfig
from logitcache.data import discovery
from logitcache.data.index import index
from logitcache.replay.pairing import Pairing, Views
from logitcache.replay.plan import Window
from logitcache.replay.view_loader import ViewLoader
from logitcache.runtime.processes import WorkerOptions, keep_freed_memory

EPOCHS = 4
VIDEO_SECONDS, FPS = 10, 30


def decode_sound(path: Path, share: float) -> None:
    with soundfile.SoundFile(path) as file:
        count = round(DEFAULT_SECONDS["audio"] * file.samplerate)
        file.seek(int(share * max(file.frames - count, 0)))
        soxr.resample(file.read(count, "float32", always_2d=True).mean(1), file.samplerate, DEFAULT_RATE)


def decode_video(path: Path, share: float) -> None:
    seconds = DEFAULT_SECONDS["video"]
    times = list(share * (VIDEO_SECONDS - seconds) + (np.arange(DEFAULT_FRAMES) + 0.5) * seconds / DEFAULT_FRAMES)
    with av.open(path) as container:
        track, converter = container.streams.video[0], av.video.reformatter.VideoReformatter()
        track.codec_context.thread_count = 1
        container.seek(int(times[0] / track.time_base), stream=track)
        for frame in container.decode(track):
            if frame.time + 1 / FPS > times[0]:
                converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
                times.pop(0)
            if not times:
                break


def write_video(photo: Path, path: Path) -> None:
    """A pan over the photo, in the size and length of Kinetics' usual copies, with a keyframe every two seconds."""
    wide = np.asarray(ImageOps.fit(Image.open(photo).convert("RGB"), (340 + VIDEO_SECONDS * FPS, 256)))
    grain = np.random.default_rng(0).integers(0, 8, (7, 256, 340, 1))
    with av.open(path, "w") as container:
        track = container.add_stream("libx264", FPS, {"g": str(2 * FPS), "preset": "veryfast"}, width=340, height=256)
        for n in range(VIDEO_SECONDS * FPS):
            pixels = (wide[:, n : n + 340] + grain[n % 7]).clip(max=255).astype(np.uint8)
            container.mux(track.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(track.encode())


def rate(clips: int, work: Callable[[], object]) -> float:
    def seconds() -> float:
        started = time.process_time()
        work()
        return time.process_time() - started

    return clips / min(seconds() for _ in range(3))


def row(title: str, folder: Path, modality: str, decode: Callable[[Path, float], None]) -> None:
    config = SaveConfig(modality=modality, workers=0)
    listings = discovery.listings_of(folder, [], config)
    samples = index(listings, config).samples
    clip = ClipInput(seconds=DEFAULT_SECONDS[modality], frames=DEFAULT_FRAMES)
    recipe = config.resolve_recipe(samples.facts(), (224, 224), clips=[clip])
    loader = ViewLoader(
        samples, discovery.roots_of(listings), recipe, Pairing(0, [len(samples)], EPOCHS), (224, 224), {}
    )
    paths = sorted(folder.iterdir()) * EPOCHS
    own = rate(len(paths), lambda: list(map(decode, paths, np.random.default_rng(0).random(len(paths)))))

    def replay(per_decode: int) -> None:
        epochs = [Views.of(epoch, np.arange(len(samples))) for epoch in range(EPOCHS)]
        windows = (Window(epochs[n : n + per_decode], (loader.spec(),)) for n in range(0, EPOCHS, per_decode))
        for _ in loader.batches(windows, WorkerOptions()):
            pass

    rates = [rate(len(paths), functools.partial(replay, per_decode)) for per_decode in (1, EPOCHS)]
    print(f"| {title} | {own:.1f} | {' | '.join(f'{each:.1f} ({each / own:.0%})' for each in rates)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sounds", type=Path, help="a folder of Ogg files, such as ESC-10")
    parser.add_argument("--photos", type=Path, help="a folder of JPEG photos, from which videos are made")
    parser.add_argument("--files", type=int, default=16)
    given = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()  # as every command and worker does
    print("| files | decoder alone | replay, 1 view per decode | replay, 4 views per decode |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for extension in ("ogg", "mp3", "flac", "wav") if given.sounds else ():
            (folder := Path(scratch, extension)).mkdir()
            paths = sorted(given.sounds.rglob("*.ogg"))
            for path in paths[:: max(1, len(paths) // given.files)]:
                soundfile.write(folder / f"{path.stem}.{extension}", *soundfile.read(path))
            row(extension, folder, "audio", decode_sound)
        if given.photos:
            (folder := Path(scratch, "mp4")).mkdir()
            for number, photo in enumerate(sorted(given.photos.rglob("*.[jJ][pP]*[gG]"))[: given.files]):
                write_video(photo, folder / f"{number}.mp4")
            row("H.264, 340x256", folder, "video", decode_video)


if __name__ == "__main__":
    main()
