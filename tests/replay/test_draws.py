"""Draws, pairs and orders: pinned for ever, and distributed as timm's are."""

import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from timm.data import mixup, rand_augment_transform
from timm.data.random_erasing import RandomErasing
from timm.data.transforms import RandomResizedCropAndInterpolation

from logitcache.config.recipe import OPERATIONS, Recipe
from logitcache.replay import choices, draws, order
from logitcache.replay.pairing import Pairing, Views

N = 6000
SEEDS = draws.hashed(np.arange(N)).astype(np.uint32)
PINNED = [
    [9, 23, 17, 38],
    [1128988060, -386040414, 271622148, -62711036],
    [3, 12, 34, 39],
    [[53, 100, 213, 264], [-12, -9, 315, 404], [62, 141, 255, 284], [35, 241, 256, 201]],
    [0, 2, 0, 2],
    [[9, 8, 7, 5, 4], [9, 8, 7, -1, 9], [9, 8, 7, -1, 14], [9, 8, 7, 2, -1]],
    [
        [1.1406, 1.3711, 0.6953, 42.0, 1.0],
        [1.0742, 1.2695, 1.3867, 36.0, 1.8831],
        [0.8477, 1.0117, 1.0742, 1.0, -0.4106],
        [0.7656, 0.9141, 0.7734, 0.0, 1.0],
    ],
    [
        [0.0812, 0.3492, 0.9895, 0.6859],
        [0.6352, 0.1631, 0.9634, 0.3774],
        [0.1751, 0.5262, 0.774, 0.9209],
        [0.0, 0.0, 0.0, 0.0],
    ],
    [0.9027, 0.7995, 0.4808, 0.2266],
    [[0.6761, 0.0, 1.0, 0.3005], [0.3497, 0.6109, 0.8651, 1.0], [0.0, 0.3473, 0.7955, 1.0], [0.0, 0.0, 0.0, 0.0]],
    [32, 33, 34],
]


def chosen(recipe=None, height=375, width=500):
    return choices.choose(recipe or Recipe(), SEEDS, np.full(N, height), np.full(N, width), 1.0)


def assert_same_distribution(a, b, slack=0.0):
    """Kolmogorov and Smirnov's test at the 0.1% level, with `slack` for rounding."""
    a, b = np.sort(a), np.sort(b)
    points = np.concatenate([a, b])

    def lead(x, y):
        return (
            np.searchsorted(x, points, "right") / len(x) - np.searchsorted(y, points + slack, "right") / len(y)
        ).max()

    assert max(lead(a, b), lead(b, a)) < 1.95 * np.sqrt(1 / len(a) + 1 / len(b))


@pytest.fixture(autouse=True)
def seeded_timm():
    random.seed(0)
    np.random.seed(0)


def test_literal_draws():
    """If this fails, every existing cache replays other views."""
    assert draws.hashed(0).tolist() == [0xE220A8397B1DCDAF]  # SplitMix64's first output
    pairing, views = Pairing(7, [37, 5], 4), Views(np.array([0, 1, 5, 5]), np.array([0, 9, 36, 40]))
    positions, seeds = pairing.draw(views)
    recipe = Recipe(crop_pad=0.1, color_jitter=0.4, vflip=0.5, reprob=0.8)
    drawn, mixes = (
        choices.choose(recipe, seeds, positions + 300, 500 - positions, 1.0),
        choices.mixes(recipe, seeds, seeds != 0),
    )
    batches = next(order.deal(order.Order(pairing, 16, 3).stream([(2, [4, 5])]), [[3, 3]]))
    got = [positions, seeds, pairing.partners(views).rows, *drawn, *mixes, batches[1].rows]
    assert [np.round(values, 4).tolist() for values in got] == PINNED


@pytest.mark.parametrize("shape", [(375, 500), (40, 900)])
def test_crops_agree_with_timm(shape):
    image = Image.new("L", shape[::-1])
    theirs = np.array(
        [RandomResizedCropAndInterpolation.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(N)]
    )
    ours = chosen(None, *shape).crops
    for column in range(4):
        assert_same_distribution(ours[:, column], theirs[:, column])
    assert_same_distribution(ours[:, 2] / ours[:, 3], theirs[:, 2] / theirs[:, 3])


@pytest.mark.parametrize("policy", ["rand-m9-mstd0.5-inc1", "rand-m6-n3-p0.7-mstd101"])
def test_operations_agree_with_timm(policy):
    transform, calls = rand_augment_transform(policy, {}), {name: [] for name in OPERATIONS}
    for name, operation in zip(OPERATIONS, transform.ops):
        assert operation.name.lower().startswith(name.replace("_", ""))
        operation.aug_fn = lambda image, amount=0, *, name=name, **_: calls[name].append(amount)
    for _ in range(N):
        transform(None)
    ours = chosen(Recipe(aa=policy))
    for number, name in enumerate(OPERATIONS):
        amounts = ours.amounts[ours.operations == number]
        assert len(amounts) == pytest.approx(len(calls[name]), rel=0.25)
        theirs = np.clip(calls[name], 1, 8) if name == "posterize" else calls[name]  # 0 bits would be a black view
        assert_same_distribution(amounts, theirs, slack=0.01 * np.abs(amounts).max())


def test_flips_and_erasing_agree_with_timm():
    ours, erase = chosen(), RandomErasing(0.25, mode="const", device="cpu")
    assert np.mean(ours.flips == 1) == pytest.approx(0.5, abs=0.02) and ours.flips.max() == 1
    masks = [erase(torch.ones(1, 100, 100))[0] == 0 for _ in range(N)]
    top, left, bottom, right = ours.erased.T
    assert_same_distribution((bottom - top) * (right - left), [mask.float().mean() for mask in masks], slack=0.005)
    assert_same_distribution(bottom - top, [mask.any(1).float().mean() for mask in masks], slack=0.01)


@pytest.mark.parametrize(("alpha", "cut", "probability"), [(0.8, 1.0, 1.0), (0.2, 0, 1.0), (0, 1.0, 0.5), (30, 0, 1.0)])
def test_mixing_agrees_with_timm(alpha, cut, probability):
    ratio, is_cut = mixup.Mixup(alpha, cut, prob=probability, mode="elem")._params_per_elem(N)
    theirs = [mixup.cutmix_bbox_and_lam((400, 400), r)[1] if c and r < 1 else r for r, c in zip(ratio, is_cut)]
    ours = choices.mixes(Recipe(mixup=alpha, cutmix=cut, mix_prob=probability), SEEDS, np.ones(N, bool))
    assert_same_distribution(ours.ratio, theirs, slack=0.005)
    assert ours.boxes.any(1).mean() == pytest.approx(np.mean(is_cut & (ratio < 1)), abs=0.03)


def test_switching_a_part_off_leaves_the_others_alone():
    full, bare = chosen(), chosen(Recipe(aa=None, reprob=0))
    assert np.array_equal(full.crops, bare.crops) and np.array_equal(full.flips, bare.flips)
    assert bare.operations.size == 0 and not bare.erased.any()
    assert set(chosen(Recipe(aa_ops=["rotate"])).operations.flat) == {-1, OPERATIONS.index("rotate")}


@given(st.lists(st.integers(1, 70), min_size=1, max_size=3), st.integers(0, 2**63 - 1), st.integers(0, 500))
def test_an_epoch_shows_each_sample_once_with_a_partner_from_its_segment(sizes, seed, epoch):
    pairing, rows = Pairing(seed, sizes, 4), np.arange(sum(sizes))
    views, segment = Views.of(epoch, rows), np.repeat(range(len(sizes)), sizes)
    positions, partners = pairing.draw(views).positions, pairing.partners(views).rows
    assert sorted(positions) == rows.tolist() and np.array_equal(pairing.views_of(epoch, positions).rows, rows)
    assert np.array_equal(segment[positions], segment) and np.array_equal(segment[partners], segment)
    assert np.array_equal(partners == rows, np.repeat(sizes, sizes) == 1)
    assert np.count_nonzero(partners[partners] != rows) == sum(size % 2 for size in sizes if size > 1)
    first = Pairing(seed, sizes[:1], 4).draw(views[: sizes[0]])  # appending changes nothing
    assert np.array_equal(first.seeds, pairing.draw(views).seeds[: sizes[0]])


def test_partners_change_within_a_block_and_groups_between_blocks():
    pairing = Pairing(0, [1000], 4)
    partners = []
    for epoch in range(40):
        views = pairing.views_of(epoch, np.arange(1000))
        partners.append(pairing.draw(pairing.partners(views)).positions)
    assert np.mean([len(set(column)) for column in np.array(partners[:4]).T]) > 3
    assert np.mean([len(set(column)) for column in np.array(partners).T]) > 30
    assert abs(np.corrcoef(np.arange(1000), partners[0])[0, 1]) < 0.1


@given(st.integers(1, 300), st.integers(1, 4), st.integers(1, 9), st.integers(0, 900), st.booleans())
def test_the_stream_serves_each_view_once_and_resumes_anywhere(count, per_decode, epochs, skip, filtered):
    usable = (lambda views: views.rows % 3 == 0) if filtered else None
    shuffled, runs = order.Order(Pairing(0, [count], 4), 16, 1, usable), order.passes(range(epochs), 4, per_decode)
    whole = Views.join(list(shuffled.stream(enumerate(runs))))
    assert sorted(zip(whole.epochs, whole.rows)) == list(
        itertools.product(range(epochs), range(0, count, 1 + 2 * filtered))
    )
    rest = Views.join([whole[:0], *shuffled.stream(enumerate(runs), skip)])
    assert np.array_equal(rest.rows, whole.rows[skip:]) and np.array_equal(rest.epochs, whole.epochs[skip:])


def test_views_of_one_decode_go_to_different_batches():
    shuffled = order.Order(Pairing(0, [512], 4), 4096, 0)
    batches = next(order.deal(shuffled.stream([(0, [0, 1, 2, 3])]), [[32] * 16]))
    assert all(len(set(batch.rows)) == 32 for batch in batches)
    assert len(set(Views.join(batches).rows)) == 128


def test_cycling_gives_new_orders_and_ends_on_whole_epochs():
    assert list(itertools.islice(order.cycle([[0, 1, 2, 3], [4]], 7), 3)) == [[0, 1, 2, 3], [4], [0, 1]]
    first, second = order.Order(Pairing(0, [200], 4), 4096, 0).stream([(0, [0]), (1, [0])])
    assert sorted(first.rows) == sorted(second.rows) and not np.array_equal(first.rows, second.rows)
