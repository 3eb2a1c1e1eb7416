"""Turns a plan into launches of the kernels and the rows of their jobs. It is all numpy, a whole window at a time."""

import functools
from typing import Any, NamedTuple

import numpy as np

from logitcache.config.recipe import OPERATIONS
from logitcache.replay import operations
from logitcache.replay.choices import Choices
from logitcache.replay.plan import Plan, in_pixels

BUFFERS = ("resident", "staged", "work")  # where an image can lie on the device
RESIDENT, STAGED, WORK = range(3)
CURVE_BYTES = 256 * 3
_FAMILIES = {
    "curve": ("invert", "posterize", "solarize", "solarize_add", "brightness"),
    "measured_curve": ("autocontrast", "equalize", "contrast"),
    "saturate": ("color",),
    "sharpen": ("sharpness",),
    "warp": ("rotate", "shear_x", "shear_y", "translate_x", "translate_y"),
}
# By operation number; the last entry is for -1, which is no operation.
_MEMBERS = {family: np.array([name in names for name in (*OPERATIONS, "")]) for family, names in _FAMILIES.items()}


class Layout(NamedTuple):
    """Where each image of a plan lies on the device."""

    buffers: np.ndarray  # [n] indices into BUFFERS
    offsets: np.ndarray  # [n] in bytes
    boxes: np.ndarray  # [n, 4] top, left, height, width: the part of the decoded image that is there


class Launch(NamedTuple):
    kernel: str
    buffers: tuple[str, ...]  # its arguments before the table
    first: int
    jobs: int
    pixels: int  # of its largest job


class Program:
    """Renders a plan at one size. Every intermediate image gets room of its own in the `work` buffer."""

    def __init__(self, plan: Plan, chosen: Choices, layout: Layout, size: tuple[int, int]) -> None:
        self.size = size
        self.views = len(plan.own)
        self.launches: list[Launch] = []
        self.work_bytes = 0
        self.measured_curves = 0
        self._area = size[0] * size[1]
        self._rows: list[np.ndarray] = []
        self._length = 0
        self._curves = [_curve(OPERATIONS.index("invert"), 0.0)]  # never empty, so that it always has an address

        offsets = self._crop(plan.image, chosen, layout)
        for numbers, amounts in zip(chosen.operations.T, chosen.amounts.T):
            for family, members in _MEMBERS.items():
                if len(which := np.flatnonzero(members[numbers])):
                    results = self._room(np.full(len(which), 3 * self._area))
                    getattr(self, f"_{family}")(offsets[which], results, numbers[which], amounts[which])
                    offsets[which] = results
        self._mix(plan, offsets, in_pixels(chosen.erased, size))
        self.table = np.concatenate(self._rows)
        self.curves = np.stack(self._curves)

    def _launch(self, kernel: str, buffers: tuple[str, ...], *columns: Any, pixels: int | None = None) -> None:
        rows = np.column_stack(columns).astype(np.int64, copy=False)
        self.launches.append(Launch(kernel, buffers, self._length, len(rows), pixels or self._area))
        self._rows.append(rows.reshape(-1))
        self._length += rows.size

    def _room(self, sizes: np.ndarray) -> np.ndarray:
        ends = self.work_bytes + sizes.cumsum()
        self.work_bytes = int(ends[-1])
        return ends - sizes

    def _crop(self, image: np.ndarray, chosen: Choices, layout: Layout) -> np.ndarray:
        """As `operations.resize`: halves each crop while it is twice too large, then resizes and flips it."""
        buffers, boxes = layout.buffers[image], layout.boxes[image]
        corners = chosen.crops[:, :2] - boxes[:, :2]
        # The first seven columns of a `resize` row.
        sources = np.column_stack([layout.offsets[image], boxes[:, 2:], corners, chosen.crops[:, 2:]])
        while len(which := np.flatnonzero((large := sources[:, 5:] >= 2 * np.array(self.size)).any(1))):
            halved = sources[which, 5:] >> large[which]
            offsets = self._resize(buffers[which], sources[which], halved, np.zeros(len(which), np.int64))
            sources[which] = np.column_stack([offsets, halved, np.zeros_like(halved), halved])
            buffers[which] = WORK
        return self._resize(buffers, sources, np.tile(self.size, (len(image), 1)), chosen.flips)

    def _resize(self, buffers: np.ndarray, sources: np.ndarray, sizes: np.ndarray, flips: np.ndarray) -> np.ndarray:
        areas = sizes[:, 0] * sizes[:, 1]
        offsets = self._room(3 * areas)
        rows = np.column_stack([sources, offsets, sizes, flips])
        for number, name in enumerate(BUFFERS):
            if (here := buffers == number).any():
                self._launch("resize", (name, "work"), rows[here], pixels=int(areas[here].max()))
        return offsets

    def _curve(self, views: np.ndarray, results: np.ndarray, numbers: np.ndarray, amounts: np.ndarray) -> None:
        distinct, uses = np.unique(numbers + 1j * amounts, return_inverse=True)  # pairs, as complex numbers
        self._launch("look_up", ("work", "curves"), views, results, len(self._curves) + uses)
        self._curves += [_curve(int(pair.real), pair.imag) for pair in distinct.tolist()]

    def _measured_curve(self, views: np.ndarray, results: np.ndarray, numbers: np.ndarray, amounts: np.ndarray) -> None:
        curves = self.measured_curves + np.arange(len(views))
        self.measured_curves += len(views)
        self._launch("measure", ("work", "measured_curves"), views, curves, numbers, _bits(amounts))
        self._launch("look_up", ("work", "measured_curves"), views, results, curves)

    def _saturate(self, views: np.ndarray, results: np.ndarray, numbers: np.ndarray, amounts: np.ndarray) -> None:
        matrices = np.rint(1024 * operations.saturation_matrix(amounts[:, None, None])).astype(np.int64)
        self._launch("saturate", ("work",), views, results, matrices.reshape(-1, 9))

    def _sharpen(self, views: np.ndarray, results: np.ndarray, numbers: np.ndarray, amounts: np.ndarray) -> None:
        self._launch("sharpen", ("work",), views, results, _bits(operations.blur_weight(amounts)))

    def _warp(self, views: np.ndarray, results: np.ndarray, numbers: np.ndarray, amounts: np.ndarray) -> None:
        def amount(name: str) -> np.ndarray:
            return np.where(numbers == OPERATIONS.index(name), amounts, 0)

        # A job does one of the five. The others have the amount 0, and add nothing.
        height, width = self.size
        cos, sin = np.cos(np.radians(amount("rotate"))), np.sin(np.radians(amount("rotate")))
        x, y = (width - 1) / 2, (height - 1) / 2
        shear_x, shear_y = amount("shear_x"), amount("shear_y")
        shift_x = x - cos * x + sin * y + shear_x / 2 + np.rint(amount("translate_x") * width)
        shift_y = y - sin * x - cos * y + shear_y / 2 + np.rint(amount("translate_y") * height)
        matrices = np.column_stack([cos, shear_x - sin, shift_x, shear_y + sin, cos, shift_y])
        self._launch("warp", ("work",), views, results, _bits(matrices))

    def _mix(self, plan: Plan, offsets: np.ndarray, erased: np.ndarray) -> None:
        images = np.column_stack([offsets, erased])
        weights = np.where(plan.mixes.boxes.any(1), 256, np.rint(plan.mixes.ratio * 256)).astype(np.int64)
        outputs = np.arange(self.views) * 3 * self._area
        boxes = in_pixels(plan.mixes.boxes, self.size)
        self._launch("mix", ("work", "noise", "out"), outputs, images[plan.own], images[plan.other], boxes, weights)


def _bits(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32).view(np.int32)


@functools.lru_cache(maxsize=4096)
def _curve(number: int, amount: float) -> np.ndarray:
    """uint8 [256, 3]: what the reference operation makes of every level."""
    levels = np.arange(256, dtype=np.uint8).repeat(3).reshape(1, 256, 3)
    operations.BY_NUMBER[number](levels, amount)
    return levels[0]
