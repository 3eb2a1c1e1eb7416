"""What a seed means under a recipe: crop, flips, operations, erasing and mixing, for many seeds at once.

Nothing here depends on the size at which a view is rendered.
"""

import functools
from typing import NamedTuple

import numpy as np

from logitcache.config.recipe import OPERATIONS, RandAugment, Recipe
from logitcache.replay import draws
from logitcache.replay.draws import Stream, uniform

CROP_TRIES = 10
_JITTERED = [OPERATIONS.index(name) for name in ("brightness", "contrast", "color")]
_policy = functools.cache(RandAugment.parse)


class Choices(NamedTuple):
    crops: np.ndarray  # [n, 4] top, left, height, width in decoded pixels; may reach outside with `crop_pad`
    flips: np.ndarray  # [n] bit 0: left-right, bit 1: upside-down
    operations: np.ndarray  # [n, steps] places in OPERATIONS, or -1
    amounts: np.ndarray  # [n, steps] in each operation's own unit
    erased: np.ndarray  # [n, 4] top, left, bottom, right as shares of the view; empty if nothing is erased


class Mixes(NamedTuple):
    ratio: np.ndarray  # [n] the view's own share; 1 if it is unmixed
    boxes: np.ndarray  # [n, 4] cutmix: where the partner shows, as in `Choices.erased`; empty for mixup


def choose(recipe: Recipe, seeds: np.ndarray, heights: np.ndarray, widths: np.ndarray, aspect: float) -> Choices:
    """`aspect` is the view's width over its height."""
    place = draws.words(Stream.PLACE, seeds, 6)
    flips = (uniform(place[4]) < recipe.hflip) + 2 * (uniform(place[5]) < recipe.vflip)
    operations, amounts = _operations(recipe, seeds)
    return Choices(
        _crops(recipe, seeds, place, heights, widths, aspect), flips, operations, amounts, _erased(recipe, seeds)
    )


def _crops(
    recipe: Recipe, seeds: np.ndarray, place: np.ndarray, heights: np.ndarray, widths: np.ndarray, aspect: float
) -> np.ndarray:
    low, high = recipe.ratio[0] * aspect, recipe.ratio[1] * aspect
    bits = draws.words(Stream.CROP, seeds, 2 * CROP_TRIES)
    area = uniform(bits[:CROP_TRIES], *recipe.scale) * (heights * widths)
    ratio = draws.log_uniform(bits[CROP_TRIES:], low, high)
    tried_h, tried_w = np.rint(np.sqrt(area / ratio)), np.rint(np.sqrt(area * ratio))
    fits = (tried_h <= heights) & (tried_w <= widths)
    first, fitted = (fits.argmax(0), np.arange(len(seeds))), fits.any(0)
    # If no try fits, take the largest centre crop of an allowed shape.
    h = np.where(fitted, tried_h[first], np.minimum(heights, np.rint(widths / low))).clip(1).astype(np.int64)
    w = np.where(fitted, tried_w[first], np.minimum(widths, np.rint(heights * high))).clip(1).astype(np.int64)
    top = np.where(fitted, draws.below(place[0], heights - h + 1), (heights - h) // 2)
    left = np.where(fitted, draws.below(place[1], widths - w + 1), (widths - w) // 2)
    if recipe.crop_pad:
        reach_y, reach_x = np.rint(recipe.crop_pad * np.stack([h, w])).astype(np.int64)
        top += draws.below(place[2], 2 * reach_y + 1) - reach_y
        left += draws.below(place[3], 2 * reach_x + 1) - reach_x
    return np.stack([top, left, h, w], 1)


def _operations(recipe: Recipe, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    operations: list[np.ndarray] = [np.zeros((0, len(seeds)), np.int64)]
    amounts: list[np.ndarray] = [np.zeros((0, len(seeds)))]
    if recipe.color_jitter:
        factors = uniform(draws.words(Stream.JITTER, seeds, 3), 1 - recipe.color_jitter, 1 + recipe.color_jitter)
        operations.append(np.repeat(_JITTERED, len(seeds)).reshape(3, -1))
        amounts.append(np.rint(factors * 256) / 256)
    if recipe.grayscale_prob:
        grey = uniform(draws.words(Stream.GREY, seeds, 1)) < recipe.grayscale_prob
        operations.append(np.where(grey, OPERATIONS.index("color"), -1))
        amounts.append(np.zeros(grey.shape))
    if recipe.aa and recipe.aa_ops:
        policy = _policy(recipe.aa)
        bits = draws.words(Stream.OPERATIONS, seeds, 4 * policy.layers).reshape(policy.layers, 4, len(seeds))
        which, applied, strength, sign = bits.swapaxes(0, 1)
        chosen = np.array([OPERATIONS.index(name) for name in recipe.aa_ops])[draws.below(which, len(recipe.aa_ops))]
        if policy.spread > 100:  # timm's way of asking for a uniform magnitude
            magnitude = uniform(strength, 0, policy.magnitude)
        else:
            magnitude = policy.magnitude + policy.spread * draws.normal(strength)
        sixteenths = np.rint(magnitude.clip(0, policy.ceiling) * 16).astype(np.int64)
        operations.append(np.where(uniform(applied) < policy.probability, chosen, -1))
        amounts.append(_amounts(policy.increasing)[chosen, draws.below(sign, 2), sixteenths])
    return np.concatenate(operations).T, np.concatenate(amounts).T


@functools.cache
def _amounts(increasing: bool) -> np.ndarray:
    """[operation, sign, sixteenths of a magnitude], on timm's scales."""
    level = np.tile(np.arange(30 * 16 + 1) / 160, (2, 1))
    signed = level * [[1], [-1]]
    bits, threshold = np.floor(4 * level), np.floor(256 * level).clip(max=256)
    table = {
        "rotate": 30 * signed,
        "posterize": (4 - bits if increasing else bits).clip(1, 8),
        "solarize": 256 - threshold if increasing else threshold,
        "solarize_add": np.floor(110 * level).clip(max=128),
        **dict.fromkeys(
            ("color", "contrast", "brightness", "sharpness"),
            (1 + 0.9 * signed).clip(0.1) if increasing else 0.1 + 1.8 * level,
        ),
        **dict.fromkeys(("shear_x", "shear_y"), 0.3 * signed),
        **dict.fromkeys(("translate_x", "translate_y"), 0.45 * signed),
    }
    return np.stack([table.get(name, 0 * level) for name in OPERATIONS])


def _erased(recipe: Recipe, seeds: np.ndarray) -> np.ndarray:
    if not recipe.reprob:
        return np.zeros((len(seeds), 4))
    bits = draws.words(Stream.ERASE, seeds, 5)
    area, ratio = uniform(bits[1], 0.02, 1 / 3), draws.log_uniform(bits[2], 0.3, 1 / 0.3)
    sides = np.sqrt([area * ratio, area / ratio]).clip(max=1)
    corner = uniform(bits[3:]) * (1 - sides)
    return (np.concatenate([corner, corner + sides]) * (uniform(bits[0]) < recipe.reprob)).T


def mixes(recipe: Recipe, seeds: np.ndarray, has_partner: np.ndarray) -> Mixes:
    if not recipe.mixup and not recipe.cutmix:
        return Mixes(np.ones(len(seeds)), np.zeros((len(seeds), 4)))
    bits = draws.words(Stream.MIX, seeds, 5)
    mixed = has_partner & (uniform(bits[0]) < recipe.mix_prob)
    cut = mixed & (
        uniform(bits[1]) < (recipe.mixup_switch_prob if recipe.mixup and recipe.cutmix else not recipe.mixup)
    )
    half, centre = np.sqrt(1 - draws.beta(bits[2], recipe.cutmix or 1)) / 2, uniform(bits[3:])
    top, left, bottom, right = boxes = np.concatenate([centre - half, centre + half]).clip(0, 1) * cut
    ratio = np.where(cut, 1 - (bottom - top) * (right - left), draws.beta(bits[2], recipe.mixup or 1))
    return Mixes(np.where(mixed, ratio, 1.0), boxes.T)
