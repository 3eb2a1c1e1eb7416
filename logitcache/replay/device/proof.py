"""Compares the device's pixels with the reference renderer's, on the device that is about to be trusted."""

import numpy as np
import torch
from torch import Tensor

from logitcache.config.recipe import OPERATIONS
from logitcache.replay import probes, render
from logitcache.replay.batch import Batch
from logitcache.replay.choices import Choices, Mixes
from logitcache.replay.device.program import STAGED, Layout, Program
from logitcache.replay.device.renderer import DeviceRenderer
from logitcache.replay.plan import Plan, ViewSpec, Window
from logitcache.replay.view_loader import ViewLoader
from logitcache.runtime.processes import WorkerOptions

# Mean differences in levels. Posterize, solarize and equalize can magnify rounding in a single view.
BATCH_LIMIT = 0.2
VIEW_LIMIT = 4.0
OPERATION_LIMIT = 0.3


class Mismatch(Exception):
    """The device's pixels differ from the reference by more than rounding."""


def prove_operations(renderer: DeviceRenderer, size: tuple[int, int], device: torch.device) -> None:
    """Puts a built-in picture through each operation on its own, since a first batch may not draw them all."""
    picture, count = probes.picture(48), len(OPERATIONS)
    each = np.arange(count)
    chosen = Choices(
        crops=np.tile([1, 2, 45, 43], (count, 1)),
        flips=each % 4,
        operations=each[:, None],
        amounts=np.array([[probes.amount(name)] for name in OPERATIONS]),
        erased=np.zeros((count, 4)),
    )
    plan = Plan(each[:1], 0 * each, each, each, each, Mixes(np.ones(count), np.zeros((count, 4))))
    layout = Layout(np.array([STAGED]), np.array([0]), np.array([[0, 0, *picture.shape[:2]]]))
    got = renderer.run(Program(plan, chosen, layout, size), {"staged": torch.from_numpy(picture).to(device)})
    expected = np.empty((count, *size, 3), np.uint8)
    for view, arguments in zip(expected, render.augment_arguments(chosen, size)):
        render.augment(picture, view, *arguments)
    gaps = _gaps(got, torch.from_numpy(expected).permute(0, 3, 1, 2))
    if gaps.max() > OPERATION_LIMIT:
        worst = OPERATIONS[int(gaps.argmax())]
        raise Mismatch(f"a test picture differs from the CPU's by {gaps.max():.1f} levels after {worst}")


def prove_batch(loader: ViewLoader, batch: Batch, specs: tuple[ViewSpec, ...]) -> None:
    (expected,) = loader.batches([Window([batch.views], specs)], WorkerOptions())
    for got, wanted in zip([batch.images, *batch.other_images], [expected.images, *expected.other_images]):
        gaps = _gaps(got, wanted)
        if gaps.max() > VIEW_LIMIT or gaps.sum() > BATCH_LIMIT * len(gaps) + VIEW_LIMIT / 4:
            raise Mismatch(
                f"its views differ from the CPU's by {gaps.mean():.2f} levels on average, and one by {gaps.max():.1f}"
            )


def _gaps(got: Tensor, expected: Tensor) -> np.ndarray:
    """The mean difference of each view."""
    return np.abs(got.cpu().numpy().astype(np.int16) - expected.numpy()).mean((1, 2, 3))
