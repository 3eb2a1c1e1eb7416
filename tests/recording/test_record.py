"""`record` and `Replay`. `python tests/recording/test_record.py` made the fixture, which never changes."""

import functools
import multiprocessing
import os
import random
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from datasets_to_record import STORE, HomeMade, Pictures, WithAlbumentations, teacher
from hypothesis import given
from hypothesis import strategies as st
from support import cli, everything_in, flip_bit, free_port, kinds
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import logitcache
from logitcache import CacheError, ConfigError, Replay, record
from logitcache.cache import manifest
from logitcache.cache.recorded import Output
from logitcache.recording import fingerprints, formats

FIXTURE = Path(__file__).parents[1] / "fixtures/recorded-format-4"
TRANSFORMS = {
    "home-made": HomeMade,
    "torchvision": lambda: v2.Compose(
        [v2.RandomResizedCrop(24), v2.RandAugment(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    ),
    "timm": lambda: timm.data.create_transform(24, True, auto_augment="rand-m9", re_prob=0.5),
    "albumentations": WithAlbumentations,
}


@pytest.fixture
def data(empty):
    return Pictures(HomeMade())


def assert_pairs(replay, epoch, **options):
    """Returns the epoch's images."""
    replay.set_epoch(epoch)
    (batch, stored), *_ = DataLoader(replay, len(replay), **options)
    said = teacher(batch)
    top = said["masks"].softmax(1).topk(2, dim=1)
    torch.testing.assert_close(stored["masks"].topk(2, dim=1).values, top.values, atol=3e-3, rtol=0)
    torch.testing.assert_close(stored["mean"], said["mean"], atol=2e-3, rtol=0)
    assert ((stored["tokens"] - said["tokens"]).abs() <= said["tokens"].abs().amax(2, keepdim=True) / 250).all()
    return batch[0]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_items_replay_as_the_teacher_saw_them_with_any_workers(empty, name):
    record(Pictures(TRANSFORMS[name]()), teacher, "c", 2, store=STORE, batch_size=4, workers=2)
    replay = Replay(Pictures(TRANSFORMS[name]()), "c")
    first, second = assert_pairs(replay, 0), assert_pairs(replay, 1, num_workers=1)
    assert not torch.equal(first, second) and torch.equal(first, assert_pairs(replay, 2))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torchvision", "albumentations"])
def test_the_epoch_reaches_persistent_workers_that_were_spawned(empty, name):
    record(Pictures(TRANSFORMS[name]()), teacher, "c", 2, store=STORE)
    replay = Replay(Pictures(TRANSFORMS[name]()), "c")
    expected = [assert_pairs(replay, epoch) for epoch in (0, 1)]
    loader = DataLoader(replay, 10, num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
    for epoch in (0, 1):
        replay.set_epoch(epoch)
        assert torch.equal(next(iter(loader))[0][0], expected[epoch])


def test_the_callers_generators_and_modes_are_left_alone(data):
    class Teacher(torch.nn.Dropout):
        def forward(self, batch):
            return teacher([super().forward(batch[0])])

    def states():
        own = data.transform
        return str(
            [
                random.getstate(),
                np.random.get_state()[1:3],
                torch.get_rng_state().tolist(),
                own.numpy.bit_generator.state,
                own.more["python"].getstate(),
            ]
        )

    before, module = states(), Teacher()
    record(data, module, "c", store=STORE)
    Replay(data, "c")[3]
    assert states() == before and module.training
    assert_pairs(Replay(data, "c"), 0)


@given(st.sampled_from([(5,), (2, 7), (9, 3, 4), (200, 2), (40_000,)]), st.integers(1, 6), st.floats(0.1, 30))
def test_the_top_k_come_back_as_dense_probabilities(shape, k, sharpness):
    logits = sharpness * torch.randn(1, *shape, generator=torch.Generator().manual_seed(k))
    output = Output(name="x", shape=shape, store=f"top{k}")
    dense, exact = formats.decode(output, list(formats.encode(output, logits).values())), logits[0].softmax(0)
    top = exact.topk(output.topk, dim=0)
    torch.testing.assert_close(dense.gather(0, top.indices), top.values, atol=5e-3, rtol=0)
    torch.testing.assert_close(dense.sum(0), torch.ones(shape[1:]), atol=1e-4, rtol=0)


def test_a_fingerprint_tolerates_rounding_and_nothing_more():
    generator = torch.Generator().manual_seed(0)
    image = torch.nn.functional.interpolate(torch.rand(1, 3, 9, 9, generator=generator), 224, mode="bicubic")[0]
    stored = fingerprints.of({"image": image, "label": 100, "name": "a"})

    def matches(image, label=100, name="a"):
        return fingerprints.matches({"name": name, "image": image, "label": label}, stored)

    erased = image.clone()
    erased[:, 50:80, 90:120] = 0
    rounded = [
        image + torch.randint(-1, 2, image.shape, generator=generator) / 255,
        image.half(),
        image.mT.contiguous().mT,
    ]
    assert all(map(matches, [image, *rounded]))
    others = [image.flip(2), image.flip(0), image.roll(8, 1), image * 255, image * 1.1, erased, image[:, 1:]]
    assert not any(map(matches, others)) and not matches(image, label=101) and not matches(image, name="b")


def test_another_data_set_teacher_or_setting_is_refused_and_changes_nothing(data):
    record(data, teacher, "c", store=STORE, seed=4)
    before, flipped = everything_in("c"), Pictures(v2.Compose([HomeMade(), v2.RandomHorizontalFlip(1)]))
    with pytest.raises(CacheError, match="Item 3 of epoch 0 is not what the teacher"):
        Replay(flipped, "c")[3]
    for message, call in {
        "not what the teacher": lambda: record(flipped, teacher, "c", 2),
        "10 items": lambda: Replay(Pictures(HomeMade(), 11), "c"),
        "different teacher": lambda: record(data, functools.partial(teacher, gain=1.2), "c", 2),
        "as top3": lambda: record(data, teacher, "c", 2, store=STORE | {"masks": "top3"}),
        "seed 4": lambda: record(data, teacher, "c", 2, seed=0),
    }.items():
        with pytest.raises(CacheError, match=message):
            call()
    assert everything_in("c") == before and record(data, teacher, "c", 3).new_records == 20
    assert "logitcache.Replay" in cli("distill", "--cache", "c", "--student", "resnet10t", status=2).stderr
    Path("c", manifest.NAME).unlink()
    with pytest.raises(CacheError, match="another cache's shards"):
        record(data, teacher, "c", store=STORE)
    assert record(data, teacher, "c", 3, store=STORE, seed=4).new_records == 0


def unseeded(image):
    return v2.functional.to_image(image) * (0.5 + (np.random.default_rng().random() < 0.5))


def by_worker(image):
    return v2.functional.to_image(image) * (1.0 + bool(torch.utils.data.get_worker_info()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": Pictures(unseeded)}, "default_rng"),
        ({"dataset": Pictures(by_worker), "workers": 1}, "the worker"),
        ({"dataset": iter([])}, "map-style"),
        ({"teacher": lambda batch: batch[0]}, "dict of tensors"),
        ({"teacher": lambda batch: {"x": batch[0][0, 0]}}, "batch of 3 first"),
        ({"teacher": lambda batch: {"x": torch.dropout(batch[0], 0.5, True)}}, "eval"),
        ({"teacher": lambda batch: {"x": batch[0] * 1e6}}, "as int8"),
        ({"teacher": lambda batch: {"x": batch[0] / 0}}, "not finite"),
        ({"teacher": lambda batch: {"x": torch.zeros(1, 1).expand(3, 1 << 26)}}, "limit"),
        ({"store": {"mask": "top2"}}, "outputs are masks"),
        ({"store": {"masks": "top0"}}, "as in top2"),
        ({"store": {"mean": "top2"}}, "dimension 1"),
        ({"epochs": 0}, "epochs"),
    ],
)
def test_what_cannot_be_recorded_is_refused_at_the_start(data, changes, message):
    with pytest.raises(logitcache.LogitcacheError, match=message):
        record(**{"dataset": data, "teacher": teacher, "cache": "c"} | changes)
    assert not Path("c").exists()


def dies_at(call):
    calls = iter(range(call))
    dying = lambda batch: teacher(batch) if next(calls, None) is not None else os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
    record(Pictures(HomeMade()), dying, "c", 3, store=STORE, batch_size=4)


def test_it_resumes_from_a_kill_and_mends_damage(data):
    process = multiprocessing.get_context("fork").Process(target=dies_at, args=(6,))
    process.start()
    process.join()
    assert "incomplete_epoch" in kinds("--cache", "c", "--no-teacher") and Replay(data, "c").epochs == 1
    assert record(data, teacher, "c", batch_size=3).new_records == 30 - 4 * 4
    assert cli("check", "--cache", "c", "--no-teacher").json["epochs"] == 3
    flip_bit(next(Path("c/shards").glob("*-e00001-*")))
    with pytest.raises(CacheError, match="damaged"):
        assert_pairs(Replay(data, "c"), 1)
    assert "damaged_shard" in kinds("--cache", "c", "--repair")
    assert record(data, teacher, "c").new_records == 10 and not list(Path("c").glob("journals/*"))
    assert_pairs(Replay(data, "c"), 1)


def as_rank(rank, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    assert record(Pictures(HomeMade()), teacher, "ranks", 3, store=STORE).new_records == 30


def test_parts_and_ranks_give_the_same_cache(data):
    ranks = [
        multiprocessing.get_context("fork").Process(target=as_rank, args=(n, port))
        for port in [free_port()]
        for n in (0, 1)
    ]
    for process in ranks:
        process.start()
    assert [record(data, teacher, "parts", 3, store=STORE, part=(n, 2)).new_records for n in (0, 1)] == [20, 10]
    assert [process.join(60) or process.exitcode for process in ranks] == [0, 0]
    assert sorted(os.listdir("ranks/shards")) == sorted(os.listdir("parts/shards"))


def test_records_of_megabytes_get_small_shards_and_a_true_estimate(data, capsys):
    def large(batch):
        return {"tokens": torch.nn.functional.interpolate(batch[0], 700, mode="bicubic").repeat(1, 2, 1, 1)}

    result = record(data, large, "c", batch_size=4)
    assert max(path.stat().st_size for path in Path("c/shards").iterdir()) < manifest.SHARD_BYTES
    assert len(os.listdir("c/shards")) == 2
    assert float(re.search(r"about ([\d.]+) MB", capsys.readouterr().err)[1]) == pytest.approx(
        result.bytes / 1e6, rel=0.15
    )
    (image, _), said = Replay(data, "c")[-1]
    torch.testing.assert_close(said["tokens"], large([image[None]])["tokens"][0].half().float(), atol=2e-3, rtol=0)


def test_inspect_and_copy_know_such_a_cache(data):
    record(data, teacher, "c", 2, store=STORE)
    assert cli("inspect", "--cache", "c").json["outputs"]["masks"] == {"shape": [6, 12, 12], "store": "top2"}
    assert cli("copy", "--cache", "c", "--output", "copy").json["new_shards"] == 2
    assert cli("copy", "--cache", "c", "--output", "copy").json["new_shards"] == 0
    assert "`masks`" in Path("copy/README.md").read_text() and cli("check", "--cache", "copy").json["unverified"]
    assert_pairs(Replay(data, "copy"), 1)
    record(data, teacher, "other", seed=1)
    assert "another cache" in cli("copy", "--cache", "other", "--output", "copy", status=3).stderr


def test_a_classifiers_cache_is_no_recording(project):
    with pytest.raises(ConfigError, match=r"logitcache\.Cache"):
        record(Pictures(HomeMade()), teacher, "cache")


def test_forgetting_set_epoch_is_told(data):
    record(data, teacher, "c", 2)
    with pytest.warns(UserWarning, match="set_epoch"):
        replay = Replay(data, "c")
        assert [replay[0] for _ in range(90)]


def test_the_fixture_replays_and_resumes(data):
    shutil.copytree(FIXTURE, "c")
    assert_pairs(Replay(data, "c"), 1)
    assert record(data, teacher, "c", 3).new_records == 10 and cli("check", "--cache", "c").json["epochs"] == 3


if __name__ == "__main__":
    record(Pictures(HomeMade()), teacher, FIXTURE, 2, store=STORE, seed=5)
