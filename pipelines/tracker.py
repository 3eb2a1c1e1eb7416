"""A small Siamese tracker (SiamRPN, Li et al. 2018) that learns from a larger one's cached maps.

python pipelines/tracker.py train teacher.pt --tracks A B --stills PHOTOS --backbone resnet18.a1_in1k --width 96
python pipelines/tracker.py train student.pt --tracks A B --stills PHOTOS --teacher teacher.pt
python pipelines/tracker.py score student.pt --tracks C D
python pipelines/tracker.py track student.pt FRAMES_OR_VIDEO X Y W H

A track is a folder with img/ and groundtruth_rect.txt, which has x, y, w, h for each frame, counted from 1.
A photo with a box is a track of one frame. Stills lend cut-outs. Within the code a box is (centre x, y, w, h).
"""

import argparse
import itertools
import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

import logitcache

EXEMPLAR, SEARCH, STRIDE, CELLS = 64, 128, 8, 11  # half the paper's sizes, to suit a CPU
RATIOS, BATCH = np.array([1 / 3, 1 / 2, 1, 2, 3]), 16
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_ratio, _y, _x = np.meshgrid(RATIOS, *2 * [STRIDE * (np.arange(CELLS) - CELLS // 2)], indexing="ij")
ANCHORS = np.stack([_x, _y, EXEMPLAR / 2 / _ratio**0.5, EXEMPLAR / 2 * _ratio**0.5]).reshape(4, -1)
WINDOW = np.tile(np.outer(*2 * [np.hanning(CELLS + 2)[1:-1]]).ravel(), len(RATIOS))


def read_track(folder: Path) -> tuple[list[Path], np.ndarray]:
    boxes = np.loadtxt((folder / "groundtruth_rect.txt").read_text().replace(",", " ").splitlines(), ndmin=2)
    if len(paths := pictures_in(folder / "img")) != len(boxes):
        raise SystemExit(f"{folder} has {len(paths):,} frames and {len(boxes):,} boxes. Each frame needs one.")
    return paths, centred(boxes)


def pictures_in(folder: Path) -> list[Path]:
    return [each for each in sorted(folder.iterdir()) if cv2.haveImageReader(str(each))]


def centred(corners: np.ndarray) -> np.ndarray:
    return np.concatenate([corners[..., :2] - 1 + corners[..., 2:] / 2, corners[..., 2:]], -1)


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of boxes [4, ...]."""
    sides = np.minimum(a[:2] + a[2:] / 2, b[:2] + b[2:] / 2) - np.maximum(a[:2] - a[2:] / 2, b[:2] - b[2:] / 2)
    shared = sides.clip(0).prod(0)
    return shared / (a[2:].prod(0) + b[2:].prod(0) - shared)


def side_of(box: np.ndarray) -> Any:
    """Of the square that holds a box and its context."""
    return np.sqrt((box[2:] + box[2:].sum(0) / 2).prod(0))


def crop(frame: np.ndarray, centre: np.ndarray, zoom: Any, size: int) -> Tensor:
    """`zoom` is the crop's pixels for one of the frame's, in all or along x and y."""
    matrix = np.column_stack([np.eye(2) * zoom, size / 2 - 0.5 - (centre - 0.5) * zoom])
    pixels = cv2.warpAffine(frame, matrix, (size, size), borderValue=cv2.mean(frame[::8, ::8]))
    return torch.from_numpy(pixels).permute(2, 0, 1)


def inner_point(photo: np.ndarray) -> np.ndarray:
    return np.array(photo.shape[1::-1]) * np.random.uniform(0.3, 0.7, 2)


def pasted(thing: np.ndarray, centre: np.ndarray, sides: np.ndarray, ground: np.ndarray, degrees: float) -> Any:
    """An oval of one photo, turned and put on another, and its box. Left in place, its ground could be followed."""
    place, mask = inner_point(ground), np.zeros(ground.shape[:2], np.uint8)
    matrix = cv2.getRotationMatrix2D(centre.tolist(), -degrees, 1)
    matrix[:, 2] += place - centre
    x, y, width, height = cv2.boundingRect(cv2.ellipse(mask, (place.tolist(), (sides + 2).tolist(), degrees), 1, -1))
    frame = cv2.copyTo(cv2.warpAffine(thing, matrix, ground.shape[1::-1]), mask, ground.copy())
    return frame, np.array([x + width / 2, y + height / 2, width, height])


class Pairs(Dataset[Any]):
    """Every item is drawn at random: an exemplar, a search crop, each anchor's label, and its offsets to the target."""

    def __init__(self, tracks: list[Path], stills: list[Path], length: int) -> None:
        self.tracks, self.stills, self.length = [read_track(each) for each in tracks], stills, length

    def __len__(self) -> int:
        return self.length

    def target(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Two frames, each with its box."""
        if self.tracks and (not self.stills or random.random() < 0.3):
            paths, boxes = random.choice(self.tracks)
            first = random.randrange(len(paths))
            second = random.choice(range(len(paths))[max(0, first - 50) : first + 50])
            return [(cv2.imread(str(paths[n]), cv2.IMREAD_COLOR_RGB), boxes[n]) for n in (first, second)]
        thing, ground = (cv2.imread(str(random.choice(self.stills)), cv2.IMREAD_COLOR_RGB) for _ in range(2))
        size = min(*thing.shape[:2], *ground.shape[:2]) * random.uniform(0.05, 0.2)
        centre, sides = inner_point(thing), size * np.exp(random.uniform(-0.6, 0.6) * np.array([1, -1]))
        return [pasted(thing, centre, sides, ground, random.gauss(0, spread)) for spread in (5, 20)]

    def view(self, frame: np.ndarray, box: np.ndarray, size: int, scale: float, shift: float) -> Any:
        zoom = EXEMPLAR / side_of(box) * np.random.uniform(1 - scale, 1 + scale, 2)
        offset = np.random.uniform(-shift, shift, 2)
        pixels = crop(frame, box[:2] - offset / zoom, zoom, size) * torch.empty(3, 1, 1).uniform_(0.85, 1.15)
        return pixels, np.append(offset, box[2:] * zoom)[:, None]

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        (first, second), is_negative = self.target(), random.random() < 0.2
        exemplar, _ = self.view(*first, EXEMPLAR, 0.05, 2)
        search, box = self.view(*(self.target()[1] if is_negative else second), SEARCH, 0.18, 32)
        overlaps, labels = iou(ANCHORS, box), np.full(ANCHORS.shape[1], -1)
        near = np.random.permutation(np.flatnonzero(overlaps >= min(0.6, overlaps.max())))[:16]
        labels[np.random.permutation(np.flatnonzero(overlaps < 0.3))[:48]] = 0
        labels[near] = not is_negative
        offsets = np.concatenate([(box[:2] - ANCHORS[:2]) / ANCHORS[2:], np.log(box[2:] / ANCHORS[2:])])
        return exemplar, search, torch.from_numpy(labels), torch.from_numpy(offsets).float()


class Branch(nn.Module):
    def __init__(self, channels: int, width: int, outputs: int) -> None:
        super().__init__()
        self.exemplar, self.search, self.outputs = block(channels, width, 3), block(channels, width, 3), outputs
        self.head = nn.Sequential(block(width, width, 1), nn.Conv2d(width, outputs * len(RATIOS), 1))

    def forward(self, exemplar: Tensor, search: Tensor) -> Tensor:
        kernels, maps = self.exemplar(exemplar).flatten(0, 1)[:, None], self.search(search)
        matched = functional.conv2d(maps.flatten(0, 1), kernels, groups=len(kernels)).unflatten(0, maps.shape[:2])
        return self.head(matched).reshape(len(maps), self.outputs, -1)


def block(inputs: int, outputs: int, kernel: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class SiamRPN(nn.Module):
    def __init__(self, backbone: str, width: int, pretrained: bool = False) -> None:
        super().__init__()
        stage = timm.create_model(backbone, features_only=True).feature_info.reduction().index(STRIDE)
        self.backbone: Any = timm.create_model(backbone, pretrained, features_only=True, out_indices=[stage])
        if hasattr(self.backbone, "blocks"):  # MobileNets would run their later stages for nothing
            del self.backbone.blocks[self.backbone.feature_info.get("stage")[0] :]
        self.scores, self.offsets = (Branch(self.backbone.feature_info.channels()[0], width, n) for n in (2, 4))

    def embed(self, pixels: Tensor) -> Tensor:
        return self.backbone(((pixels.to(DEVICE) - 114.0) / 58).contiguous(memory_format=torch.channels_last))[0]

    def match(self, embedded: Tensor, search: Tensor) -> dict[str, Tensor]:
        """Each anchor's two logits and four offsets."""
        both = embedded[..., 1:-1, 1:-1], self.embed(search)
        return {"scores": self.scores(*both), "offsets": self.offsets(*both)}

    def forward(self, batch: list[Tensor]) -> dict[str, Tensor]:
        return self.match(self.embed(batch[0]), batch[1])


def load(path: Path) -> SiamRPN:
    saved = torch.load(path, DEVICE)
    model = SiamRPN(saved["backbone"], saved["width"]).to(DEVICE)
    model.load_state_dict(saved["weights"])
    return model.eval()


def loss_of(said: dict[str, Tensor], batch: list[Tensor], taught: dict[str, Tensor] | None) -> Tensor:
    def mean(values: Tensor, weights: Tensor) -> Tensor:
        return (values * weights).sum() / weights.sum().clamp(min=1)

    (labels, offsets), log_probs = (each.to(DEVICE) for each in batch[2:]), said["scores"].log_softmax(1)
    loss = -(mean(log_probs[:, 1], labels == 1) + mean(log_probs[:, 0], labels == 0)) / 2
    loss = loss + 1.2 * mean((said["offsets"] - offsets).abs().sum(1), labels == 1)
    if taught is None:
        return loss
    scores, offsets = taught["scores"].to(DEVICE), taught["offsets"].to(DEVICE)
    divergence = functional.kl_div(log_probs, scores, reduction="none").sum(1).mean()
    return loss + 2 * divergence + mean((said["offsets"] - offsets).abs().sum(1), scores[:, 1])


def train(given: argparse.Namespace) -> dict[str, int]:
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(given.seed)
    stills = sorted(path for folder in given.stills for path in folder.rglob("*") if cv2.haveImageReader(str(path)))
    pairs: Any = Pairs(given.tracks, stills, given.pairs)
    if given.teacher:
        cache, store = given.teacher.with_suffix(".cache"), {"scores": "top2", "offsets": "fp16"}
        logitcache.record(pairs, load(given.teacher), cache, given.stored, store=store, workers=given.workers)
        pairs = logitcache.Replay(pairs, cache)
    model, skipped = SiamRPN(given.backbone, given.width, pretrained="." in given.backbone).to(DEVICE), 0
    loader = DataLoader(pairs, BATCH, shuffle=True, drop_last=True, num_workers=given.workers)
    heads = [*model.scores.parameters(), *model.offsets.parameters()]
    optimizer = torch.optim.AdamW([{"params": model.backbone.parameters()}, {"params": heads}])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [5e-4, 5e-3], given.epochs * len(loader), pct_start=0.1)
    for epoch in range(given.epochs):
        model.train().backbone.eval().requires_grad_(epoch >= given.epochs * 2 // 3)
        if given.teacher:
            pairs.set_epoch(epoch)
        for item in loader:
            batch, taught = item if given.teacher else (item, None)
            optimizer.zero_grad()
            if (loss := loss_of(model(batch), batch, taught)) < 1e4:  # which a NaN is not
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 10)
            else:
                skipped += 1
            optimizer.step()  # with no gradients it changes nothing
            schedule.step()
    torch.save({"backbone": given.backbone, "width": given.width, "weights": model.state_dict()}, given.model)
    return {"steps": given.epochs * len(loader), "skipped": skipped}


@torch.no_grad()
def follow(model: SiamRPN, frames: Iterable[np.ndarray], box: np.ndarray) -> Iterator[np.ndarray]:
    """A box for each frame, starting with the one that is given."""
    frames = iter(frames)
    exemplar = model.embed(crop(next(frames), box[:2], EXEMPLAR / side_of(box), EXEMPLAR)[None])
    yield box
    for frame in frames:
        zoom, whole = EXEMPLAR / side_of(box), np.array(frame.shape[1::-1])
        said = model.match(exemplar, crop(frame, box[:2], zoom, SEARCH)[None])
        scores, offsets = said["scores"][0].softmax(0)[1].cpu().numpy(), said["offsets"][0].cpu().numpy()
        found = np.concatenate([ANCHORS[:2] + offsets[:2] * ANCHORS[2:], ANCHORS[2:] * np.exp(offsets[2:])]) / zoom
        changes = np.abs(np.log([side_of(found) / side_of(box), found[2] / found[3] * box[3] / box[2]])).sum(0)
        scores = scores * np.exp(-0.04 * (np.exp(changes) - 1))
        best = np.argmax(0.56 * scores + 0.44 * WINDOW)
        size = box[2:] + 0.4 * scores[best] * (found[2:, best] - box[2:])
        box = np.append((box[:2] + found[:2, best]).clip(0, whole), size.clip(4, whole))
        yield box


def frames_of(path: Path) -> Iterator[np.ndarray]:
    if path.is_dir():
        return (cv2.imread(str(each), cv2.IMREAD_COLOR_RGB) for each in pictures_in(path))
    video = cv2.VideoCapture(str(path))
    if not video.isOpened():
        raise SystemExit(f"{path} is neither a folder of frames nor a video.")
    read = itertools.takewhile(lambda pair: pair[0], (video.read() for _ in itertools.count()))
    return (cv2.cvtColor(frame, cv2.COLOR_BGR2RGB) for _, frame in read)


def success_and_precision(found: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """As OTB defines them, in percent."""
    success = iou(found.T, truth.T) > np.linspace(0, 1, 21)[:, None]
    return 100 * np.array([success.mean(), (np.linalg.norm(found[:, :2] - truth[:, :2], axis=1) <= 20).mean()])


def score(given: argparse.Namespace) -> dict[str, Any]:
    model, rows = load(given.model), []
    for folder in given.tracks:
        truth = read_track(folder)[1]
        found = np.array(list(follow(model, frames_of(folder / "img"), truth[0])))
        rows.append([success_and_precision(boxes, truth) for boxes in (found, truth[:1])])
    own, still = (dict(zip(("success", "precision"), each.tolist())) for each in np.mean(rows, 0))
    return own | {"box that never moves": still}


def track(given: argparse.Namespace) -> list[list[float]]:
    boxes = follow(load(given.model), frames_of(given.frames), centred(np.array(given.box)))
    return [np.append(box[:2] + 1 - box[2:] / 2, box[2:]).round(1).tolist() for box in boxes]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    training, scoring, tracking = parsers = [commands.add_parser(each.__name__) for each in (train, score, track)]
    for own, function in zip(parsers, (train, score, track)):
        own.set_defaults(run=function)
        own.add_argument("model", type=Path)
    training.add_argument("--tracks", type=Path, nargs="+", default=[])
    training.add_argument("--stills", type=Path, nargs="+", default=[])
    training.add_argument("--teacher", type=Path, help="a tracker that was trained here")
    training.add_argument("--backbone", default="mobilenetv3_small_100.lamb_in1k", help="pretrained if it has a tag")
    for name, default in {"width": 48, "epochs": 6, "stored": 3, "pairs": 4000, "workers": 0, "seed": 0}.items():
        training.add_argument(f"--{name}", type=int, default=default)
    scoring.add_argument("--tracks", type=Path, nargs="+", required=True)
    tracking.add_argument("frames", type=Path)
    tracking.add_argument("box", type=float, nargs=4)
    arguments = parser.parse_args()
    print(json.dumps(arguments.run(arguments)))
