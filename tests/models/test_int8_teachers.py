"""Frozen models in int8 on the CPU."""

import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support import STUDENT, cli, make_transformer
from torch import nn

import logitcache
from logitcache.cache.manifest import Manifest
from logitcache.models import arithmetic, loading
from logitcache.models.int8_kernels import Int8Conv, Int8Linear, Rounder
from logitcache.runtime import devices
from logitcache.scoring import forward

pytestmark = pytest.mark.skipif(not devices.cpu_has_int8(), reason="needs AVX2")
SAVE = ["save", "--teacher", "wide", "--unlabelled", "data", "--epochs", "2", "--cache"]


@pytest.fixture
def wide(project, monkeypatch):
    torch.manual_seed(0)
    make_transformer("wide", 128)
    without_amx = {**torch.cpu.get_capabilities(), "amx_bf16": False}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: without_amx)
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: False)
    for name in ("DEAR_MACS", "WIDE_MACS_PER_OUTPUT"):
        monkeypatch.setattr(arithmetic, name, 1)


def test_a_huge_channel_costs_little_and_a_changed_tensor_is_rounded_again():
    torch.manual_seed(0)
    layer, tokens = nn.Linear(256, 128), torch.randn(2, 9, 256)
    layer.weight.data[:, 7] = 0
    tokens[..., 7] = 60
    rounded = Int8Linear(layer, Rounder())
    for _ in range(2):
        assert (rounded(tokens) - layer(tokens)).norm() < 0.075 * layer(tokens).norm()  # unturned, it is 0.14
        tokens.neg_()
    assert torch.equal(rounded(tokens[1:]), rounded(tokens)[1:])
    torch.testing.assert_close(rounded(torch.zeros(1, 256))[0], layer.bias.data)


@pytest.mark.parametrize(("kernel", "stride", "bias"), [(1, 1, True), (1, 2, False), (3, 2, True), (3, 1, False)])
def test_only_a_convolution_after_a_relu_is_rounded_and_each_picture_by_itself(kernel, stride, bias):
    torch.manual_seed(0)
    last = nn.Conv2d(128, 128, kernel, stride, kernel // 2, bias=bias)
    layers = nn.Conv2d(3, 128, 3), nn.Conv2d(128, 128, 1), nn.ReLU(), last, nn.Flatten()
    model = loading.load(logitcache.Teacher(nn.Sequential(*layers), 16, headless=True))
    rounded = arithmetic.converted(model, devices.Compute(torch.device("cpu"), "int8", None))
    assert [isinstance(layer, Int8Conv) for layer in rounded.module] == [False, False, False, True, False]
    exact, found = model.try_on(model.examples()), rounded.try_on(model.examples())
    assert 0 < (found - exact).norm() < 0.012 * exact.norm()
    inputs = torch.rand(2, 128, 5, 5) * torch.tensor([1000, 1]).view(2, 1, 1, 1)
    torch.testing.assert_close(rounded.module[3](inputs)[1:], rounded.module[3](inputs[1:]))


def test_a_convolutions_bias_makes_up_for_its_rounded_weights():
    layer, inputs = nn.Conv2d(128, 128, 1, bias=False), torch.ones(1, 128, 2, 2)
    layer.weight.data.fill_(0.001)[:, 0] = 1  # all but one round to 0
    torch.testing.assert_close(Int8Conv(layer)(inputs), layer(inputs))


def test_auto_takes_int8_and_check_is_as_sharp_as_in_fp32(wide, monkeypatch):
    cli(*SAVE, "fast")
    cli(*SAVE, "plain", "--set", "precision=fp32")
    assert [Manifest.read(Path(name)).precision for name in ("fast", "plain")] == ["int8", "fp32"]
    fast, plain = (logitcache.Cache(name).records(0).probs.astype(float) for name in ("fast", "plain"))
    assert 0 < np.abs(fast - plain).mean() < 0.01
    same = cli("check", "--cache", "fast", "--all", "-b", 5).json
    assert same["embedding_error"] < 1e-3 and not same["unverified"]
    assert cli("check", "--cache", "fast", "--set", "precision=fp32").json["unverified"]
    original = Int8Linear.forward
    monkeypatch.setattr(Int8Linear, "forward", lambda self, inputs: 1.05 * original(self, inputs))
    cli("check", "--cache", "fast", status=3)


class Plain(nn.Sequential):
    """It has no BatchNorm, and reads a convolution's settings."""

    def __init__(self):
        torch.manual_seed(0)
        sizes = [(3, 3), (128, 1), (128, 3), (128, 3)]
        layers = [each for given, side in sizes for each in (nn.Conv2d(given, 128, side), nn.ReLU())]
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 3))

    def forward(self, images):
        return super().forward(images) * self[2].stride[0]


def test_int8_gives_the_same_bits_whatever_the_memory_format():
    compute, outputs = devices.Compute(torch.device("cpu"), "int8", None), []
    for memory_format in (torch.contiguous_format, torch.channels_last):
        model = loading.load(logitcache.Teacher(Plain().to(memory_format=memory_format), 12))
        outputs.append(forward.frozen(model, compute)(model.examples()))
    assert torch.equal(*outputs)


@pytest.mark.parametrize(("held", "precision"), [(None, "int8"), (threading.Lock(), "fp32")])
def test_auto_rounds_convolutions_unless_the_module_cannot_be_copied(wide, held, precision):
    teacher = logitcache.Teacher(Plain(), 16)
    teacher.module.held = held
    logitcache.save(logitcache.SaveConfig(teacher=teacher, unlabelled="data", cache="new", epochs=1))
    assert Manifest.read(Path("new")).precision == precision
    found = logitcache.check(logitcache.CheckConfig(teacher=teacher, cache="new", batch_size=5))
    assert found.ok and not found.unverified


def test_a_teacher_that_int8_changes_stays_in_float(wide, monkeypatch):
    monkeypatch.setattr("logitcache.models.int8_kernels.weight_steps", lambda weight, _: weight.abs().amax(1, True))
    assert "int8 changes" in cli(*SAVE, "new").stderr and Manifest.read(Path("new")).precision == "fp32"


def test_scoring_and_live_teachers_take_the_same_path(wide, monkeypatch):
    ask = ["--model", "wide", "--data", "data"]
    exact = cli("eval", *ask)
    monkeypatch.setattr(forward, "MANY_IMAGES", 30)
    fast = cli("eval", *ask)
    assert "int8" not in exact.stderr and 0 < abs(fast.json["loss"] - exact.json["loss"]) < 0.02
    assert all("runs in int8" in cli(*command, *ask).stderr for command in (["predict"], ["train", "-c", "probe"]))
    live = ["distill", "--student", "resnet10t", *STUDENT, "--live", "--teacher", "wide", "--unlabelled", "data"]
    assert "cpu, fp32." in cli(*live, "--epochs", 1, "--set", "precision=int8").stderr


def test_int8_is_refused_where_it_would_do_nothing(project):
    given = ["--data", "data", "--set", "precision=int8"]
    assert "wide linear layers" in cli("save", "--teacher", "teacher", "--cache", "new", *given, status=2).stderr
    assert "-c qat" in cli("train", "--model", "resnet10t", *given, status=2).stderr and not Path("new").exists()
