"""The public loader and dataset."""

import gc
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from support import cli, views
from torch.utils.data import DataLoader

import logitcache


@pytest.fixture
def cache(template):
    return logitcache.Cache(template / "cache")


@pytest.mark.parametrize(("world_size", "batch_size"), [(1, 64), (2, 6), (2, 9), (3, 4), (4, 3), (5, 8)])
def test_ranks_share_an_epoch_in_equally_many_batches(cache, world_size, batch_size):
    loaders = [cache.loader(2, batch_size, rank=rank, world_size=world_size) for rank in range(world_size)]
    batches = [list(loader) for loader in loaders]
    assert (
        {len(each) for each in batches} == {len(loader) for loader in loaders} == {-(-37 // (world_size * batch_size))}
    )
    assert sorted(n for each in batches for batch in each for n in batch.samples.tolist()) == list(range(37))


def test_a_batch_has_the_promised_types_and_outlives_the_next(cache):
    batch, *_ = cache.loader(0, 2, img_size=40, workers=1)
    assert (batch.images.dtype, batch.images.shape, batch.samples.dtype) == (torch.uint8, (2, 3, 40, 40), torch.int64)
    assert torch.equal(batch.images, views(cache, 0, img_size=40)[0][batch.samples])
    moved = batch.to("meta")
    assert moved.images.is_meta and moved.labels.is_meta and moved.soft_targets(2).is_meta  # so nothing is read back


def test_set_epoch_cycles_and_forgetting_it_warns(cache):
    loader = cache.loader(0, 64)
    (first,) = loader
    with pytest.warns(UserWarning, match="set_epoch"):
        list(loader)
    with warnings.catch_warnings(action="error"):
        loader.set_epoch(5)
        (again,) = loader
        loader.sampler.set_epoch(3)
        (third,) = loader
    assert not torch.equal(again.samples, first.samples)
    assert torch.equal(again.images[again.samples.argsort()], first.images[first.samples.argsort()])
    assert torch.equal(third.images[third.samples.argsort()], views(cache, 3)[0])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_dataset_reaches_persistent_workers(cache, method):
    dataset = cache.dataset()
    dataset[0]  # the parent has read a shard before it forks
    loader = DataLoader(dataset, 10, num_workers=1, persistent_workers=True, multiprocessing_context=method)
    for epoch in (0, 3, 6):
        dataset.set_epoch(epoch)
        for got, expected in zip(zip(*loader), views(cache, epoch % 5)):
            torch.testing.assert_close(torch.cat(got), expected)


def test_the_dataset_warns_when_stuck_on_an_epoch(cache):
    dataset = cache.dataset()
    assert len(list(dataset)) == 37
    with pytest.warns(UserWarning, match="set_epoch"):
        list(dataset)


def test_two_readers_in_one_process(template, cache):
    expected = views(cache, 1)[1]
    with ThreadPoolExecutor(4) as threads:
        assert all(
            torch.equal(got[1], expected) for got in threads.map(lambda _: views(template / "cache", 1), range(8))
        )
    for a, b in zip(cache.loader(1, 5, workers=1), logitcache.Cache(template / "cache").loader(1, 5, workers=1)):
        assert torch.equal(a.images, b.images)


@pytest.mark.slow
def test_hundreds_of_epochs_leak_nothing(project):
    cli("save", "--teacher", "teacher", "--data", "val", "--cache", "new", "--epochs", "200")
    cache, process, marks = logitcache.Cache("new"), psutil.Process(os.getpid()), []
    for epoch in range(400):
        next(iter(cache.loader(epoch % 200, 4, workers=int(epoch % 40 == 0))))
        if epoch in (199, 399):
            gc.collect()
            marks.append((process.num_fds(), process.num_threads(), len(process.children()), process.memory_info().rss))
    assert all(late <= early for early, late in zip(marks[0][:3], marks[1][:3])) and marks[1][3] - marks[0][3] < 5e6
