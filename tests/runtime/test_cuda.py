"""Skipped without a GPU."""

import time

import pytest
import timm
import torch
from support import STUDENT, assert_same_cache, cli, views

import logitcache
from logitcache.replay.prefetch import on_device
from logitcache.runtime.transfers import DeviceClock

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
def test_a_step_is_rendered_and_replayed_on_the_device(project, precision):
    """A capture fails if the step waits for the device, and `graphs=true` does not fall back."""
    options = ["--epochs", "12", "--val", "val", "--device", "cuda", "--set", f"precision={precision}"]
    options += ["--set", "graphs=true", "--set", "render=device", "--set", "model_ema_decay=0.5"]
    assert cli("distill", "--student", "resnet10t", *STUDENT, *options).json["top1"] > 80


def test_the_teacher_is_replayed_on_the_device(project):
    save = ["save", "--teacher", "teacher", "--data", "data", "--epochs", "5", "--cache", "new", "-b", "8"]
    cli(*save, "--device", "cuda", "--set", "graphs=true", "--set", "render=device")
    assert cli("check", "--cache", "new", "--all", "--device", "cpu").json["ok"]


@pytest.mark.parametrize("topk", [10, 100])
def test_the_shaped_tail_is_rebuilt_within_a_graph_and_nothing_is_warned_of(project, capfd, topk):
    teacher = logitcache.Teacher(timm.create_model("resnet10t", num_classes=300), 32)
    logitcache.save(logitcache.SaveConfig(teacher=teacher, unlabelled="data", cache="wide", epochs=2, topk=topk))
    cache = logitcache.Cache("wide")
    for batch in on_device(cache.loader(0, 37), torch.device("cuda")):
        expected = views(cache, 0)[1][batch.samples.cpu()]
        torch.testing.assert_close(batch.soft_targets().cpu(), expected, atol=1e-4, rtol=0)
    run = {"student": "resnet10t", "pretrained": False, "cache": "wide", "epochs": 4, "batch_size": 16}
    logitcache.distill(logitcache.DistillConfig(**run, device="cuda", graphs=True))
    assert "Warning" not in capfd.readouterr().err


def test_the_host_may_wait_while_the_device_is_busy():
    clock, square = DeviceClock(torch.device("cuda")), torch.ones(8192, 8192, device="cuda")
    for _ in range(50):
        square @ square
    with clock.running():
        time.sleep(0.05)
    torch.cuda.synchronize()
    with clock.running():
        pass
    assert clock.seconds < 0.02
