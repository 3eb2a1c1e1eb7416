"""Skipped without a GPU."""

import pytest
import torch
from support import STUDENT, assert_same_cache, cli, views

import logitcache
from logitcache.replay.prefetch import on_device
from logitcache.training.loop import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def test_prefetched_batches_and_targets_arrive_whole(template):
    torch.cuda.init()
    cache = logitcache.Cache(template / "cache")
    images, targets = views(cache, 0)
    for batch in on_device(cache.loader(0, 4, workers=2), torch.device("cuda")):
        assert torch.equal(batch.images.cpu(), images[batch.samples.cpu()]) and batch.soft_targets().is_cuda
        torch.testing.assert_close(batch.soft_targets().cpu(), targets[batch.samples.cpu()], atol=1e-4, rtol=0)


def test_a_cache_from_either_device_passes_on_the_other(project):
    save = ["save", "--teacher", "teacher", "--data", "data", "--epochs", "5", "--topk", "2"]
    cli(*save, "--cache", "low", "--device", "cuda")
    cli(*save, "--cache", "cpu", "--device", "cpu")
    assert cli("check", "--cache", "low", "--device", "cpu").json["ok"]
    assert cli("check", "--cache", "cpu", "--device", "cuda").json["ok"]
    assert_same_cache("cache", "cpu")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_does_not_wait_for_the_device(project, monkeypatch, precision):
    learn = Trainer._learn

    def strict(self, batch):
        torch.cuda.set_sync_debug_mode("error" if self.step > 8 else "default")
        try:
            learn(self, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "_learn", strict)
    options = ["--epochs", "12", "--val", "val", "--device", "cuda", "--set", f"precision={precision}"]
    assert cli("distill", "--student", "resnet10t", *STUDENT, *options).json["top1"] > 80
