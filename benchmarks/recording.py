"""`Replay` against the bare data set, in CPU time on one thread: python benchmarks/recording.py CACHE PHOTOS

The masks are those of CACHE, from `pipelines/segmenter.py`, enlarged to a grid of 56 x 56.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

import logitcache
from logitcache.cache.recorded import Recording
from logitcache.recording import formats

ITEMS, ROUNDS = 240, 5


class Photos(torch.utils.data.Dataset[Any]):
    def __init__(self, folder: Path) -> None:
        self.paths = sorted(path for path in folder.rglob("*") if path.is_file())[:ITEMS]
        random = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.ColorJitter(0.3, 0.3, 0.3)]
        self.transform = v2.Compose(
            [*random, v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize([0.5], [0.25])]
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        return self.transform(Image.open(self.paths[index]).convert("RGB")), index


def rate(dataset: Any) -> float:
    started = time.process_time()
    count = sum(1 for _ in torch.utils.data.DataLoader(dataset, 16, shuffle=True))
    return 16 * count / (time.process_time() - started)


def main(cache: Path, folder: Path) -> None:
    torch.set_num_threads(1)
    stored, photos = Recording(cache), Photos(folder)
    (masks,) = stored.manifest.outputs

    def teacher(batch: Any) -> dict[str, torch.Tensor]:
        records = (stored.chunk(0, n) for n in batch[1].tolist())
        dense = torch.stack([formats.decode(masks, [each[c.name] for c in masks.columns]) for each in records])
        return {"masks": torch.nn.functional.interpolate(dense.clamp(min=1e-6).log(), 56, mode="bicubic")}

    with tempfile.TemporaryDirectory() as work:
        result = logitcache.record(photos, teacher, work, store={"masks": "top2"})
        replay = logitcache.Replay(photos, work)
        rates = np.array([[rate(photos), rate(replay)] for _ in range(ROUNDS)])
    bare, replayed = np.median(rates, 0)
    print(f"{np.median(rates[:, 1] / rates[:, 0]):.0%} of the bare rate: {replayed:.0f} views/s against {bare:.0f}")
    print(f"{result.bytes / result.records:,.0f} bytes a view")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
