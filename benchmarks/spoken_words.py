"""`train -c audio` with no other flag on ten short words, for docs/results.md. It needs espeak-ng, and resumes.

python benchmarks/spoken_words.py [WORK]

Each file has its own accent, pitch, speed, start and noise. No voice of the test files is among the training files.
"""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile
from typed import Work

WORDS = ["yes", "no", "up", "down", "left", "right", "on", "off", "stop", "go"]
ACCENTS = ["en-us", "en-gb", "en-gb-scotland", "en-gb-x-rp", "en-029", "en-gb-x-gbclan"]
VOICES = {
    "train": ["m1", "m2", "m3", "m4", "m5", "f1", "f2", "f3", "klatt"],
    "test": ["m6", "m7", "f4", "f5", "klatt2"],
}
TAKES = 6  # of each word by each voice


def speak(folder: Path, voices: list[str], random: np.random.Generator) -> None:
    for word in WORDS:
        (folder / word).mkdir(parents=True)
        for number, voice in enumerate(voices * TAKES):
            how = [
                "-v",
                f"{random.choice(ACCENTS)}+{voice}",
                "-p",
                random.integers(20, 80),
                "-s",
                random.integers(130, 210),
            ]
            wav = subprocess.run(
                ["espeak-ng", *map(str, how), "--stdout", word], capture_output=True, check=True
            ).stdout
            speech, rate = soundfile.read(io.BytesIO(wav))
            speech = np.pad(speech, (random.integers(rate // 5), 0))[: rate * 95 // 100] * random.uniform(0.2, 1)
            noise = random.normal(0, random.uniform(0.001, 0.02), len(speech))
            soundfile.write(folder / word / f"{number}.wav", speech + noise, rate)


def main(work: Work) -> None:
    for seed, (part, voices) in enumerate(VOICES.items()):
        if not (work.folder / part).exists():
            speak(work.folder / part, voices, np.random.default_rng(seed))
    run = work.command(
        "train", "train", "-c", "audio", "--model", "resnet18.a1_in1k", "--data", "train", "--output", "run"
    )
    print(f"top-1 on other voices {work.top1('run', work.folder / 'test'):.1f}, after {run['cpu']:.0f} CPU seconds")


if __name__ == "__main__":
    main(Work(Path(sys.argv[1] if len(sys.argv) > 1 else "spoken-words-work")))
