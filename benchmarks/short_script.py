"""What a short script gives: a head on frozen features, and a fine-tuning loop. Both learn a cache's probabilities.

python benchmarks/short_script.py TRAIN TEST MODEL PX EPOCHS    runs them on labels instead

The loop starts from that head, and draws fresh crops, flips and colour jitter. It learns by KL at temperature 2, with
AdamW at batch 32, a rate of 0.003 times each tensor's size, and a cosine with a tenth of warm-up.
It holds no photo out.
"""

import math
import sys
import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import timm
import torch
from torch import Tensor
from torch.nn import functional

import logitcache

BATCH, TEMPERATURE, RELATIVE_RATE = 32, 2, 0.003


class Script:
    def __init__(self, cache: Path | None, photos: Path, test: Path, student: str, size: int, bf16: bool) -> None:
        """With no cache it learns the names of the photos' folders."""
        keys, classes, self.targets = _taught(cache) if cache else _labelled(photos)
        self.photos = [cv2.imread(str(photos / key), cv2.IMREAD_COLOR_RGB) for key in keys]
        paths = sorted(test.glob("*/*"))
        self.test = [cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in paths]
        self.labels = torch.tensor([classes.index(path.parent.name) for path in paths])
        torch.manual_seed(0)
        arguments = {"img_size": size} if student.startswith("vit") else {}
        self.model: Any = timm.create_model(student, pretrained=True, num_classes=len(classes), **arguments)
        self.model.to(memory_format=torch.channels_last)
        self.size, self.bf16, self.random = size, bf16, np.random.default_rng(0)

    def floor(self) -> float:
        """Fits the model's head. The penalty is the best of five on every fifth photo."""
        features, test = self._features(self.photos), self._features(self.test)
        centre = features.mean(0)
        scale = (features - centre).square().sum(1).mean().sqrt()
        features, test = (functional.pad((each - centre) / scale, (0, 1), value=1.0) for each in (features, test))
        held = torch.arange(len(features)) % 5 == 0

        def held_out_loss(penalty: float) -> float:
            rows = _regression(features[~held], self.targets[~held], penalty)
            return float(functional.cross_entropy(features[held] @ rows, self.targets[held]))

        rows = _regression(features, self.targets, min((1, 0.3, 0.1, 0.03, 0.01), key=held_out_loss))
        head = self.model.get_classifier()
        head.weight.data.copy_(TEMPERATURE * rows[:-1].T / scale)
        head.bias.data.copy_(TEMPERATURE * (rows[-1] - centre / scale @ rows[:-1]))
        return self._top1(test @ rows)

    def fine_tune(self, epochs: int) -> dict[str, float]:
        started, steps = time.process_time(), epochs * math.ceil(len(self.photos) / BATCH)
        rates = [RELATIVE_RATE * max(float(p.detach().square().mean().sqrt()), 0.01) for p in self.model.parameters()]
        groups = [{"params": [p], "weight_decay": 0.05 * (p.ndim > 1)} for p in self.model.parameters()]
        optimizer = torch.optim.AdamW(groups, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, steps, pct_start=0.1, cycle_momentum=False)
        order = np.concatenate([self.random.permutation(len(self.photos)) for _ in range(2 * epochs)])
        self.model.train()
        for chosen in order[: steps * BATCH].reshape(steps, BATCH):
            with torch.autocast("cpu", torch.bfloat16, enabled=self.bf16):
                logits = self.model(self._inputs([self._augmented(self.photos[n]) for n in chosen]))
            optimizer.zero_grad()
            (TEMPERATURE**2 * functional.cross_entropy(logits.float() / TEMPERATURE, self.targets[chosen])).backward()
            optimizer.step()
            schedule.step()
        seconds = time.process_time() - started
        with torch.no_grad():
            return {"top1": self._top1(self.model.get_classifier()(self._features(self.test))), "cpu": seconds}

    def _augmented(self, photo: np.ndarray) -> np.ndarray:
        area, ratio = self.random.uniform(0.5, 1), math.exp(self.random.uniform(-0.29, 0.29))
        height, width = (round(side * min(1, math.sqrt(area * r))) for side, r in zip(photo.shape, (ratio, 1 / ratio)))
        top, left = self.random.integers([photo.shape[0] - height + 1, photo.shape[1] - width + 1])
        view = self._squashed(photo[top : top + height, left : left + width])
        view = cv2.flip(view, 1) if self.random.random() < 0.5 else view
        brightness, contrast, colour = self.random.uniform(0.8, 1.2, 3)
        grey = cv2.cvtColor(cv2.cvtColor(view, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        gain, shift = brightness * contrast, brightness * (1 - contrast) * float(grey[::4, ::4].mean())
        return cv2.addWeighted(view, gain * colour, grey, gain * (1 - colour), shift)

    def _squashed(self, photo: np.ndarray) -> np.ndarray:
        return cv2.resize(photo, (self.size, self.size), interpolation=cv2.INTER_AREA)

    def _inputs(self, views: list[np.ndarray]) -> Tensor:
        mean, std = (torch.tensor(self.model.pretrained_cfg[key]) for key in ("mean", "std"))
        return ((torch.from_numpy(np.stack(views)) / 255 - mean) / std).permute(0, 3, 1, 2)

    @torch.no_grad()
    def _features(self, photos: list[np.ndarray]) -> Tensor:
        model, parts = self.model.eval(), []
        for start in range(0, len(photos), BATCH):
            inputs = self._inputs([self._squashed(photo) for photo in photos[start : start + BATCH]])
            with torch.autocast("cpu", torch.bfloat16, enabled=self.bf16):
                parts.append(model.forward_head(model.forward_features(inputs), pre_logits=True).float())
        return torch.cat(parts)

    def _top1(self, logits: Tensor) -> float:
        return 100 * float((logits.argmax(1) == self.labels).float().mean())


def _taught(cache: Path) -> tuple[list[str], list[str], Tensor]:
    opened = logitcache.Cache(cache)
    records, classes = opened.records(0), opened.classes
    rest = np.exp(records.log_tail.astype(np.float32)) / max(len(classes) - opened.topk, 1)
    probs = torch.from_numpy(rest)[:, None].repeat(1, len(classes))
    probs.scatter_(1, torch.from_numpy(records.indices).long(), torch.from_numpy(records.probs).float())
    return list(opened.keys), classes, (probs.clamp(min=1e-12).log() / TEMPERATURE).softmax(1)


def _labelled(photos: Path) -> tuple[list[str], list[str], Tensor]:
    """The labels are smoothed by a tenth."""
    paths, classes = sorted(photos.glob("*/*")), sorted(each.name for each in photos.iterdir())
    hot = functional.one_hot(torch.tensor([classes.index(path.parent.name) for path in paths]))
    return [str(path.relative_to(photos)) for path in paths], classes, 0.9 * hot + 0.1 / len(classes)


def _regression(features: Tensor, targets: Tensor, penalty: float) -> Tensor:
    rows = torch.zeros(features.shape[1], targets.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([rows], max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = functional.cross_entropy(features @ rows, targets) + penalty / 2 / len(features) * rows.square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    return rows.detach()


if __name__ == "__main__":
    train, test, student, size, epochs = sys.argv[1:]
    script = Script(None, Path(train), Path(test), student, int(size), bf16=False)
    print({"floor": script.floor(), **script.fine_tune(int(epochs))})
