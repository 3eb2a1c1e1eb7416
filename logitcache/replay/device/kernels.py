"""The pixel operations as Triton kernels. Each follows OpenCV's arithmetic, so most results are equal to the bit.

Images are uint8 [height, width, 3] at byte offsets in flat buffers. A launch does `count` jobs of one kind. Each job
is a row of int64 in `table`, from element `first` on; a float is stored as its bits. A program takes a tile of JOBS
jobs by PIXELS pixels. `program.py` writes the rows.
"""
# Triton reads annotations, and takes only `tl.constexpr`.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from logitcache.config.recipe import OPERATIONS
from logitcache.replay import operations

_FILL = tl.constexpr(operations.FILL[0])
_RED, _GREEN, _BLUE = (tl.constexpr(weight) for weight in operations.LUMA)
_EQUALIZE = tl.constexpr(OPERATIONS.index("equalize"))
_CONTRAST = tl.constexpr(OPERATIONS.index("contrast"))
# These change at every launch. Triton would compile again for values of 1 and for multiples of 16.
kernel = triton.jit(do_not_specialize=["first", "count"])


@triton.jit
def _tile(table, first, count, COLUMNS: tl.constexpr, JOBS: tl.constexpr, PIXELS: tl.constexpr):
    """This program's rows [JOBS, 1], which of them exist, and its pixels [1, PIXELS]."""
    job = tl.program_id(0) * JOBS + tl.arange(0, JOBS)[:, None]
    pixel = tl.program_id(1) * PIXELS + tl.arange(0, PIXELS)[None, :]
    return table + first + tl.minimum(job, count - 1) * COLUMNS, job < count, pixel


@triton.jit
def _int(pointer):
    return tl.load(pointer).to(tl.int32)


@triton.jit
def _float(pointer):
    return _int(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _read(pointer, mask):
    return tl.load(pointer, mask, other=0).to(tl.int32)


@triton.jit
def _nearest(value):
    """Halves go to the even neighbour."""
    up = tl.floor(value + 0.5)
    whole = up.to(tl.int32)
    return tl.where(up - value == 0.5, whole & -2, whole)


@triton.jit
def _level(value):
    return _nearest(tl.minimum(tl.maximum(value, 0.0), 255.0)).to(tl.uint8)


@triton.jit
def _mirrored(at, size):
    """Reflects about the first and the last pixel."""
    at = tl.abs(at)
    return tl.maximum(tl.minimum(at, 2 * size - 2 - at), 0)


@triton.jit
def _taps(at, length, out_length, start, size):
    """The two image lines that an output line lies between, and the second one's weight in 2048ths."""
    centre = (at.to(tl.float32) + 0.5) * (length.to(tl.float32) / out_length.to(tl.float32)) - 0.5
    low = tl.floor(centre)
    before = tl.minimum(tl.maximum(low.to(tl.int32), 0), length - 1)
    after = tl.minimum(low.to(tl.int32) + 1, length - 1)
    return _mirrored(start + before, size), _mirrored(start + after, size), _nearest((centre - low) * 2048.0)


@kernel
def resize(source, work, table, first, count, JOBS: tl.constexpr, PIXELS: tl.constexpr):
    """Crops, resizes bilinearly and flips.

    Row: image offset, height, width; crop top, left, height, width; output offset, height, width; flips.
    """
    row, exists, pixel = _tile(table, first, count, 11, JOBS, PIXELS)
    image = source + tl.load(row)
    height, width = _int(row + 1), _int(row + 2)
    out_height, out_width, flips = _int(row + 8), _int(row + 9), _int(row + 10)
    inside = exists & (pixel < out_height * out_width)
    y, x = pixel // out_width, pixel % out_width
    y = tl.where((flips & 2) != 0, out_height - 1 - y, y)
    x = tl.where((flips & 1) != 0, out_width - 1 - x, x)
    y0, y1, down = _taps(y, _int(row + 5), out_height, _int(row + 3), height)
    x0, x1, right = _taps(x, _int(row + 6), out_width, _int(row + 4), width)
    upper, lower = image + y0 * width * 3, image + y1 * width * 3
    out = work + tl.load(row + 7) + pixel * 3
    for c in tl.static_range(3):
        a = _read(upper + x0 * 3 + c, inside) * (2048 - right) + _read(upper + x1 * 3 + c, inside) * right
        b = _read(lower + x0 * 3 + c, inside) * (2048 - right) + _read(lower + x1 * 3 + c, inside) * right
        value = ((((2048 - down) * (a >> 4)) >> 16) + ((down * (b >> 4)) >> 16) + 2) >> 2
        tl.store(out + c, value.to(tl.uint8), inside)


@triton.jit
def _tone_curve(counts, kind, amount, grey, AREA: tl.constexpr):
    levels = tl.arange(0, 256)
    low, high = tl.min(tl.where(counts > 0, levels, 255), 0), tl.max(tl.where(counts > 0, levels, 0), 0)
    darkest = tl.sum(tl.where(levels == low, counts, 0), 0)
    equalized = (tl.cumsum(counts, 0) - darkest).to(tl.float32) * (255.0 / tl.maximum(AREA - darkest, 1).to(tl.float32))
    stretched = (levels - low).to(tl.float32) * (255.0 / tl.maximum(high - low, 1).to(tl.float32))
    curve = tl.where(high > low, tl.where(kind == _EQUALIZE, equalized, stretched), levels.to(tl.float32))
    return _level(tl.where(kind == _CONTRAST, amount * levels.to(tl.float32) + (1 - amount) * grey, curve))


@kernel
def measure(work, curves, table, first, count, H: tl.constexpr, W: tl.constexpr, PIXELS: tl.constexpr):
    """Makes the tone curves of autocontrast, equalize and contrast from a view's histograms. One program per job.

    Row: view offset, curve number, operation, amount.
    """
    row = table + first + tl.program_id(0) * 4
    view, levels = work + tl.load(row), tl.arange(0, 256)
    red = tl.where(levels == 0, H * W - (H * W + PIXELS - 1) // PIXELS * PIXELS, 0)  # the padding will count as 0
    green, blue = red, red
    for start in range(0, H * W, PIXELS):
        pixel = start + tl.arange(0, PIXELS)
        red += tl.histogram(_read(view + pixel * 3, pixel < H * W), 256)
        green += tl.histogram(_read(view + pixel * 3 + 1, pixel < H * W), 256)
        blue += tl.histogram(_read(view + pixel * 3 + 2, pixel < H * W), 256)
    luma = _RED * red.to(tl.float32) + _GREEN * green.to(tl.float32) + _BLUE * blue.to(tl.float32)
    grey = _nearest(tl.sum(luma * levels.to(tl.float32), 0) / (H * W)).to(tl.float32)
    out, kind, amount = curves + tl.load(row + 1) * 768 + levels * 3, _int(row + 2), _float(row + 3)
    tl.store(out, _tone_curve(red, kind, amount, grey, H * W))
    tl.store(out + 1, _tone_curve(green, kind, amount, grey, H * W))
    tl.store(out + 2, _tone_curve(blue, kind, amount, grey, H * W))


@kernel
def look_up(
    work, curves, table, first, count, H: tl.constexpr, W: tl.constexpr, JOBS: tl.constexpr, PIXELS: tl.constexpr
):
    """Puts a view through a tone curve of [256, 3]. Row: view offset, output offset, curve number."""
    row, exists, pixel = _tile(table, first, count, 3, JOBS, PIXELS)
    inside = exists & (pixel < H * W)
    view, out = work + tl.load(row) + pixel * 3, work + tl.load(row + 1) + pixel * 3
    curve = curves + tl.load(row + 2) * 768
    for c in tl.static_range(3):
        tl.store(out + c, tl.load(curve + _read(view + c, inside) * 3 + c), inside)


@kernel
def saturate(work, table, first, count, H: tl.constexpr, W: tl.constexpr, JOBS: tl.constexpr, PIXELS: tl.constexpr):
    """Row: view offset, output offset, a 3×3 colour matrix in 1024ths."""
    row, exists, pixel = _tile(table, first, count, 11, JOBS, PIXELS)
    inside = exists & (pixel < H * W)
    view, out = work + tl.load(row) + pixel * 3, work + tl.load(row + 1) + pixel * 3
    red, green, blue = _read(view, inside), _read(view + 1, inside), _read(view + 2, inside)
    for c in tl.static_range(3):
        total = _int(row + 2 + 3 * c) * red + _int(row + 3 + 3 * c) * green + _int(row + 4 + 3 * c) * blue
        tl.store(out + c, tl.minimum(tl.maximum((total + 512) >> 10, 0), 255).to(tl.uint8), inside)


@kernel
def sharpen(work, table, first, count, H: tl.constexpr, W: tl.constexpr, JOBS: tl.constexpr, PIXELS: tl.constexpr):
    """Row: view offset, output offset, the weight of the 3×3 mean."""
    row, exists, pixel = _tile(table, first, count, 3, JOBS, PIXELS)
    inside, weight = exists & (pixel < H * W), _float(row + 2)
    view, out = work + tl.load(row), work + tl.load(row + 1) + pixel * 3
    y, x = pixel // W, pixel % W
    left, right = _mirrored(x - 1, W) * 3, _mirrored(x + 1, W) * 3
    for c in tl.static_range(3):
        total = tl.full((JOBS, PIXELS), 0, tl.int32)
        for line in tl.static_range(3):
            start = view + _mirrored(y + line - 1, H) * (W * 3) + c
            total += _read(start + left, inside) + _read(start + x * 3, inside) + _read(start + right, inside)
        own = _read(view + pixel * 3 + c, inside).to(tl.float32)
        tl.store(out + c, _level((1 - weight) * own + weight * ((total + 4) // 9).to(tl.float32)), inside)


@triton.jit
def _or_fill(view, y, x, inside, H: tl.constexpr, W: tl.constexpr):
    within = inside & (y >= 0) & (y < H) & (x >= 0) & (x < W)
    return tl.where(within, _read(view + (y * W + x) * 3, within), _FILL).to(tl.float32)


@kernel
def warp(work, table, first, count, H: tl.constexpr, W: tl.constexpr, JOBS: tl.constexpr, PIXELS: tl.constexpr):
    """Rotates, shears or shifts. Row: view offset, output offset, a 2×3 matrix from output to view."""
    row, exists, pixel = _tile(table, first, count, 8, JOBS, PIXELS)
    inside = exists & (pixel < H * W)
    view, out = work + tl.load(row), work + tl.load(row + 1) + pixel * 3
    out_y, out_x = (pixel // W).to(tl.float32), (pixel % W).to(tl.float32)
    at_x = _float(row + 2) * out_x + (_float(row + 3) * out_y + _float(row + 4))
    at_y = _float(row + 5) * out_x + (_float(row + 6) * out_y + _float(row + 7))
    right, down = at_x - tl.floor(at_x), at_y - tl.floor(at_y)
    y, x = tl.floor(at_y).to(tl.int32), tl.floor(at_x).to(tl.int32)
    for c in tl.static_range(3):
        upper = _or_fill(view + c, y, x, inside, H, W)
        upper += right * (_or_fill(view + c, y, x + 1, inside, H, W) - upper)
        lower = _or_fill(view + c, y + 1, x, inside, H, W)
        lower += right * (_or_fill(view + c, y + 1, x + 1, inside, H, W) - lower)
        tl.store(out + c, _level(upper + down * (lower - upper)), inside)


@triton.jit
def _within(box, y, x):
    return (y >= _int(box)) & (x >= _int(box + 1)) & (y < _int(box + 2)) & (x < _int(box + 3))


@kernel
def mix(
    work, noise, out, table, first, count, H: tl.constexpr, W: tl.constexpr, JOBS: tl.constexpr, PIXELS: tl.constexpr
):
    """Erases a box in each of two augmented images, and mixes them into a view.

    Row: output offset; own offset and erased box; the partner's; the cutmix box; the own weight in 256ths.
    """
    row, exists, pixel = _tile(table, first, count, 16, JOBS, PIXELS)
    inside = exists & (pixel < H * W)
    y, x = pixel // W, pixel % W
    own, own_erased = work + tl.load(row + 1) + pixel * 3, _within(row + 2, y, x)
    other, other_erased = work + tl.load(row + 6) + pixel * 3, _within(row + 7, y, x)
    weight = tl.where(_within(row + 11, y, x), 0, _int(row + 15))
    view = out + tl.load(row) + pixel * 3
    for c in tl.static_range(3):
        grain = _read(noise + pixel * 3 + c, pixel < H * W)
        total = weight * tl.where(own_erased, grain, _read(own + c, inside))
        total += (256 - weight) * tl.where(other_erased, grain, _read(other + c, inside))
        tl.store(view + c, ((total + 127 + ((total >> 8) & 1)) >> 8).to(tl.uint8), inside)  # halves go to even
