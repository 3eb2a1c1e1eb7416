"""A small part of Fashion-MNIST for the demo. CREDIT.txt has its origin and licence."""

import lzma
from importlib import resources
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")
PARTS = {"labelled": 100, "unlabelled": 3000, "test": 1500}


def unpack(folder: Path) -> None:
    """Writes each part as a folder of PNG files."""
    data = lzma.decompress(resources.files(__name__).joinpath("images.xz").read_bytes())
    images = iter(np.frombuffer(data, np.uint8).reshape(-1, 28, 28))
    for part, count in PARTS.items():
        for number in range(count):
            place = folder / part / ("" if part == "unlabelled" else CLASSES[number * len(CLASSES) // count])
            place.mkdir(parents=True, exist_ok=True)
            image, path = Image.fromarray(next(images)), place / f"{number}.png"
            if not path.exists() or not path.stat().st_size:
                image.save(path)
