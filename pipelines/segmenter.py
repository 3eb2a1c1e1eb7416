"""A small segmenter from a few masks and many photos: python pipelines/segmenter.py DATA OUTPUT

DATA has train/ and test/, each with images/NAME.jpg and masks/NAME.png; unlabelled/; and classes.txt. A mask's values
number the lines of that file, and 255 is ignored. It needs the `transformers` and `onnx` extras.
"""

import argparse
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import tv_tensors
from torchvision.transforms import v2

import logitcache

IGNORED, BATCH, MASKS_IN_A_BATCH, PIXELS_A_PATCH = 255, 12, 4, 11
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
normalised = v2.Normalize([123.7, 116.3, 103.5], [58.4, 57.1, 57.4])


class Photos(Dataset[Any]):
    """Pixels from 0 to 255, with their mask if `masks`."""

    def __init__(self, paths: list[Path], size: list[int], masks: bool, augment: bool) -> None:
        self.paths, self.masks, aspect = paths, masks, size[1] / size[0]
        crop = v2.RandomResizedCrop(size, (0.55, 1), (0.8 * aspect, 1.2 * aspect))
        random = v2.Compose([crop, v2.RandomHorizontalFlip(), v2.ColorJitter(0.3, 0.3, 0.3)])
        self.transform = random if augment else v2.Resize(size)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        path = self.paths[index]
        image = tv_tensors.Image(Image.open(path).convert("RGB"))
        if not self.masks:
            return self.transform(image).as_subclass(Tensor)
        image, mask = self.transform(image, tv_tensors.Mask(Image.open(path.parents[1] / "masks" / f"{path.stem}.png")))
        return image.as_subclass(Tensor), mask[0].long()


def enlarged(logits: Tensor, like: Tensor) -> Tensor:
    return functional.interpolate(logits, like.shape[-2:], mode="bilinear")


def mask_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """At half the size, which costs a quarter."""
    masks = masks[:, ::2, ::2].to(DEVICE)
    return functional.cross_entropy(enlarged(logits, masks), masks, ignore_index=IGNORED)


class Probe(nn.Module):
    """A linear layer on DINOv2's patch tokens from four depths. It gives each quarter of a patch its own classes."""

    def __init__(self, name: str, classes: int) -> None:
        super().__init__()
        self.backbone = transformers.AutoModel.from_pretrained(name).eval().requires_grad_(False)
        self.head = nn.Sequential(nn.Conv2d(4 * self.backbone.config.hidden_size, 4 * classes, 1), nn.PixelShuffle(2))

    def tokens(self, images: Tensor) -> Tensor:
        config, grid = self.backbone.config, [round(side / PIXELS_A_PATCH) for side in images.shape[-2:]]
        pixels = functional.interpolate(
            normalised(images.float()), [config.patch_size * n for n in grid], mode="bilinear"
        )
        states = self.backbone(pixels, output_hidden_states=True).hidden_states
        chosen = torch.stack([states[config.num_hidden_layers * sixths // 6] for sixths in (2, 4, 5, 6)], 2)
        return (
            functional.layer_norm(chosen[:, -grid[0] * grid[1] :], [config.hidden_size])
            .flatten(2)
            .mT.unflatten(2, grid)
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.tokens(images))

    def fit(self, labelled: Photos, views: int = 4, steps: int = 400) -> None:
        seen = [(self.tokens(x.to(DEVICE)), y) for _ in range(views) for x, y in DataLoader(labelled, BATCH)]
        tokens, masks = map(torch.cat, zip(*seen))
        batches = (torch.randint(len(masks), (BATCH,)) for _ in range(steps))
        train(self.head, (mask_loss(self.head(tokens[n]), masks[n]) for n in batches), steps, 5e-3)


class Published(nn.Module):
    """Any semantic segmenter in transformers. Its outputs must be the lines of classes.txt."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.network = transformers.AutoModelForSemanticSegmentation.from_pretrained(name)
        self.processor = transformers.AutoImageProcessor.from_pretrained(name)

    def forward(self, images: Tensor) -> Tensor:
        pixels = self.processor(images.cpu(), do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values
        return self.network(pixels.to(images.device)).logits


class Student(nn.Module):
    """A timm backbone whose three coarsest maps are added up at the finest of them."""

    def __init__(self, name: str, classes: int, width: int = 64) -> None:
        super().__init__()
        self.backbone = timm.create_model(name, pretrained="." in name, features_only=True, out_indices=(-3, -2, -1))
        self.sides = nn.ModuleList(block(count, width, 1) for count in self.backbone.feature_info.channels())
        self.head = nn.Sequential(block(width, width, 3), nn.Conv2d(width, classes, 1))

    def forward(self, images: Tensor) -> Tensor:
        maps = self.backbone(normalised(images.float()).contiguous(memory_format=torch.channels_last))
        return self.head(sum(enlarged(side(each), maps[0]) for side, each in zip(self.sides, maps)))


def block(inputs: int, outputs: int, kernel: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, 1, kernel // 2), nn.BatchNorm2d(outputs), nn.ReLU())


def train(model: nn.Module, losses: Iterator[Tensor], steps: int, rate: float) -> None:
    optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps + 1, pct_start=0.1)
    for loss in losses:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    model.eval()


def student_loss(student: Student, labelled: list[Tensor], taught: tuple[Tensor, Tensor] | None) -> Tensor:
    """The cross-entropy with the masks, and the mean KL over cells to the teacher's probabilities."""
    images, masks = labelled
    logits = student(torch.cat([images, *(taught or ())[:1]]).to(DEVICE))
    loss = mask_loss(logits[: len(masks)], masks)
    if taught is None:
        return loss
    own = logits[len(masks) :]
    return loss + 2 * functional.cross_entropy(own, enlarged(taught[1].to(DEVICE), own))


@torch.no_grad()
def mean_iou(model: nn.Module, test: Photos, classes: int, examples: Path) -> float:
    """It also draws the first photos, above their true masks and the model's."""
    counts, palette = torch.zeros(classes**2), torch.randint(256, (256, 3), generator=torch.Generator().manual_seed(3))
    for number, (images, masks) in enumerate(DataLoader(test, 8)):
        given = enlarged(model(images.to(DEVICE)), masks).argmax(1).cpu()
        counts += torch.bincount((masks * classes + given)[masks != IGNORED], minlength=classes**2)
        if not number:
            rows = [torch.cat([*row], 1) for row in (images.movedim(1, 3), palette[masks], palette[given])]
            Image.fromarray(torch.cat(rows).numpy().astype(np.uint8)).save(examples)
    counts = counts.view(classes, classes)
    return 100 * float((counts.diag() / (counts.sum(0) + counts.sum(1) - counts.diag())).nanmean())


def photos_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in Image.registered_extensions())


def teacher_of(given: argparse.Namespace, labelled: Photos, classes: int) -> nn.Module:
    if not transformers.AutoConfig.from_pretrained(given.teacher).model_type.startswith("dinov2"):
        return Published(given.teacher).to(DEVICE).eval()
    path = given.output / "probe-{}-{}-{}x{}.pt".format(Path(given.teacher).name, given.masks, *given.size)
    probe = Probe(given.teacher, classes).to(DEVICE)
    if not path.exists():
        probe.fit(labelled)
        torch.save(probe.head.state_dict(), path)
    probe.head.load_state_dict(torch.load(path, DEVICE))
    return probe


def lessons(given: argparse.Namespace, pile: Photos, teacher: nn.Module) -> Iterator[Any]:
    """Batches of photos that have no mask, with the teacher's probabilities."""

    @torch.no_grad()
    def answer(images: Tensor) -> dict[str, Tensor]:
        return {"masks": teacher(images.to(DEVICE))}

    if given.learn_from == "live":
        for _ in range(given.epochs):
            yield from (
                (x, answer(x)["masks"].softmax(1)) for x in DataLoader(pile, BATCH, True, num_workers=given.workers)
            )
        return
    logitcache.record(pile, answer, given.output / "cache", given.stored, store={"masks": "top2"}, batch_size=8)
    replay = logitcache.Replay(pile, given.output / "cache")
    for epoch in range(given.epochs):
        replay.set_epoch(epoch)
        yield from ((x, said["masks"]) for x, said in DataLoader(replay, BATCH, True, num_workers=given.workers))


def main(given: argparse.Namespace) -> dict[str, float]:
    torch.manual_seed(0)
    given.output.mkdir(parents=True, exist_ok=True)
    classes, paths = (
        len((given.data / "classes.txt").read_text().splitlines()),
        photos_in(given.data / "train/images"),
    )
    labelled = Photos(paths[: given.masks], given.size, masks=True, augment=True)
    pile = Photos([*paths[given.masks :], *photos_in(given.data / "unlabelled")], given.size, False, augment=True)
    test = Photos(photos_in(given.data / "test/images"), given.size, masks=True, augment=False)
    teacher = teacher_of(given, labelled, classes)
    if given.learn_from == "nothing":
        return {"mIoU": mean_iou(teacher, test, classes, given.output / "teacher.png")}

    torch.manual_seed(given.seed)
    started, steps = time.process_time(), given.epochs * -(-len(pile) // BATCH)
    student = Student(given.student, classes).to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    count = MASKS_IN_A_BATCH + BATCH * (given.learn_from == "masks")
    with_masks = DataLoader(labelled, count, sampler=RandomSampler(labelled, num_samples=count * steps))
    taught = itertools.repeat(None) if given.learn_from == "masks" else lessons(given, pile, teacher)
    train(student, (student_loss(student, *pair) for pair in zip(with_masks, taught)), steps, given.lr)
    seconds, name = time.process_time() - started, given.output / f"student-{given.learn_from}"
    score = mean_iou(student, test, classes, name.with_suffix(".png"))
    whole = nn.Sequential(student.cpu(), nn.Upsample(given.size, mode="bilinear")).eval()
    names: dict[str, Any] = {"input_names": ["pixels"], "output_names": ["logits"]}
    torch.onnx.export(
        whole, (test[0][0][None],), name.with_suffix(".onnx"), external_data=False, verbose=False, **names
    )
    return {"mIoU": score, "cpu_seconds": seconds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--teacher", default="facebook/dinov2-small", help="DINOv2, or a segmenter in transformers")
    parser.add_argument("--student", default="mobilenetv3_small_100.lamb_in1k", help="pretrained if it has a tag")
    parser.add_argument(
        "--learn-from",
        default="cache",
        choices=["cache", "live", "masks", "nothing"],
        help="nothing scores the teacher",
    )
    parser.add_argument("--masks", type=int, default=50, help="how many of train/ to use; the rest count as unlabelled")
    parser.add_argument("--size", type=int, nargs=2, default=[224, 160], metavar=("H", "W"))
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--stored", type=int, default=2, help="epochs in the cache")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    print(json.dumps(main(parser.parse_args())))
