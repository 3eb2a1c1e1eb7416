"""The device renderer against the reference. With no GPU, Triton's interpreter runs the kernels."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import STUDENT, Command, assert_same_cache, assert_same_weights, at, cli, distill, log_lines, views

import logitcache
from logitcache.config.recipe import OPERATIONS, SMALL_IMAGE_RECIPE, Recipe
from logitcache.config.runtime import LoaderConfig
from logitcache.replay import open_cache, stream
from logitcache.replay.pairing import Views
from logitcache.replay.plan import ViewSpec, Window
from logitcache.replay.stream import ViewStream
from logitcache.runtime.processes import WorkerOptions
from logitcache.targets.store import TargetStore
from logitcache.training.step.optimization import Optimization

kernels = pytest.importorskip("logitcache.replay.device.kernels")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SAVE = ["save", "--teacher", "teacher", "--data", "data", "--cache", "new", "--epochs", "5", "--topk", "2"]
ON_DEVICE = ["--set", "render=device", "--device", DEVICE.type]
interpreted = pytest.mark.skipif(DEVICE.type == "cuda", reason="compares weights from the CPU")


def loader_of(folder, **recipe):
    store = TargetStore(Path(folder, "cache"))
    loader = open_cache.view_loader(store, open_cache.find_images(store, None, ()))
    return replace(loader, recipe=Recipe(**recipe)) if recipe else loader


def windows(specs, epochs=(0,), count=37):
    return [Window([Views.of(epoch, rows) for rows in np.array_split(np.arange(count), 3)], specs) for epoch in epochs]


def gaps(loader, wanted, options=WorkerOptions(), **settings):  # noqa: B008
    """The mean difference of each view from the reference. All else in the batches must be equal."""
    rendered = ViewStream(loader, DEVICE, LoaderConfig(render="device", **settings), repeats=True)
    found = []
    for got, expected in zip(
        rendered.batches(wanted, options), replace(loader).batches(wanted, WorkerOptions()), strict=True
    ):
        for ours, theirs in zip(got.to("cpu").tensors(), expected.tensors(), strict=True):
            assert (ours.dtype, ours.shape, ours.stride()) == (theirs.dtype, theirs.shape, theirs.stride())
            if ours.ndim == 4:
                found += (ours.float() - theirs).abs().mean((1, 2, 3)).tolist()
            else:
                assert torch.equal(ours, theirs)
    return np.array(found)


@pytest.fixture
def unproved(monkeypatch):
    """The test does the comparing."""
    monkeypatch.setattr("logitcache.replay.device.proof.prove_operations", lambda *_: None)


@pytest.fixture
def plain(project, unproved):
    """A cache with no RandAugment, which spares the interpreter most of its launches."""
    shutil.rmtree("cache")
    cli(*SAVE, "--cache", "cache", "--set", "aa=null")


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_at_all_strengths(template, unproved, name):
    loader = loader_of(template, aa="rand-m15-mmax15-mstdinf-n1-p1", aa_ops=[name], reprob=0, mix_prob=0)
    assert gaps(loader, windows((ViewSpec((21, 30)),), count=12)).max() < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "size"),
    [
        ({"aa": "rand-m9-mstd0.5-inc1"}, (32, 32)),
        (SMALL_IMAGE_RECIPE | {"crop_pad": 0.5}, (48, 48)),
        ({"color_jitter": 0.4, "grayscale_prob": 0.3, "vflip": 0.5, "aa": "rand-m7-n4-p0.9", "reprob": 1}, (24, 40)),
        ({"scale": (0.8, 1), "aa": None, "decode_size": 32}, (5, 5)),  # several halvings
        ({"scale": (0.0001, 0.01), "crop_pad": 0.3, "aa": None}, (1, 9)),
    ],
)
def test_whole_recipes_with_a_twin_and_a_second_size(template, unproved, recipe, size):
    specs = (ViewSpec(size), ViewSpec((16, 16)), ViewSpec(size, twin=True))
    found = gaps(loader_of(template, **recipe), windows(specs, count=24), decoded_mb=0)
    assert len(found) == 72 and found.mean() < 0.05 and found.max() < 1


def test_flat_and_very_thin_images(project, unproved):
    Path("odd").mkdir()
    for n, shape in enumerate([(1, 1), (1, 300), (700, 2), (3, 3), (64, 64), (32, 32)]):
        pixels = (
            np.random.default_rng(n).integers(0, 256, (*shape, 3)) if n < 4 else np.full((*shape, 3), 255 * (n - 4))
        )
        Image.fromarray(pixels.astype(np.uint8)).save(f"odd/{n}.png")
    cli("save", "--teacher", "teacher", "--unlabelled", "odd", "--cache", "own/cache", "--epochs", "4")
    loader = loader_of("own", crop_pad=0.5, aa="rand-m9-n3-p1", aa_ops=["equalize", "autocontrast", "contrast"])
    assert gaps(loader, windows((ViewSpec((32, 32)),), range(4), 6)).max() < 0.5


@pytest.mark.parametrize(
    ("settings", "options", "words"),
    [
        ({}, WorkerOptions(2, "fork"), "resident there"),
        ({"resident_mb": 0}, WorkerOptions(1, "spawn"), "in host memory"),
        ({"decoded_mb": 0}, WorkerOptions(2, "fork"), "decoded as they are needed"),
    ],
)
def test_each_feed_is_named_and_gives_the_same_views(template, unproved, monkeypatch, capsys, settings, options, words):
    monkeypatch.setattr(stream, "MERGED_VIEWS", 1)
    monkeypatch.setattr("logitcache.replay.device.feed.FETCH_BYTES", 40_000)  # more fetches than there are slots
    loader = loader_of(template, aa=None, scale=(0.1, 0.3))
    assert gaps(loader, windows((ViewSpec((32, 32)),), range(3)), options, **settings).max() < 0.05
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "rendered" in line]
    assert words in line


def test_resident_images_are_decoded_once_and_others_once_for_a_window(template, unproved, monkeypatch):
    from logitcache.data.media import images

    decodes, decode = [], images.decoded
    monkeypatch.setattr(images, "decoded", lambda *given: decodes.append(given[1]) or decode(*given))
    monkeypatch.setattr("logitcache.replay.device.proof.prove_batch", lambda *_: None)
    monkeypatch.setattr(stream, "MERGED_VIEWS", 1)
    block = Window([Views.of(epoch, np.arange(16)) for epoch in range(4)], (ViewSpec((8, 8)),))
    for megabytes, expected in ((None, 16), (0, 32)):
        config = LoaderConfig(render="device", decoded_mb=megabytes)
        rendered = ViewStream(loader_of(template, aa=None), DEVICE, config, repeats=True)
        assert len(list(rendered.batches([block, block], WorkerOptions()))) == 8 and len(decodes) == expected
        decodes.clear()


@pytest.mark.slow
def test_save_check_distill_train_and_a_live_teacher(project):
    assert "rendered on" in cli(*SAVE, *ON_DEVICE).stderr
    assert_same_cache("cache", "new", atol=0.03)
    assert cli("check", "--cache", "new", "--all").json["ok"]
    for output, command in {
        "cached": ["distill", "--student", "resnet10t"],
        "live": ["distill", "--student", "resnet10t", "--live"],
        "labels": ["train", "--model", "resnet10t", "--data", "data"],
    }.items():
        short = [*command, *STUDENT, "--epochs", "1", "--set", "lr=1e-5"]
        cli(*short, "--output", output, *ON_DEVICE)
        cli(*short, "--output", f"{output}-cpu")
        (ours,), (theirs,) = log_lines(output), log_lines(f"{output}-cpu")
        assert (ours["render"], theirs["render"]) == ("device", "cpu")
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=0.02) and ours["teacher_acc"] == theirs["teacher_acc"]


@pytest.mark.slow
def test_the_public_loader_renders_on_a_device_only_when_given_one(template, capsys):
    cache = logitcache.Cache(template / "cache")
    images, targets = views(cache, 1)
    assert "rendered" not in capsys.readouterr().err
    abandoned = iter(cache.loader(0, 2, workers=1, device=DEVICE))
    first = next(abandoned)
    got_images, got_targets = views(cache, 1, device=DEVICE)
    assert "rendered on" in capsys.readouterr().err and got_images.device.type == DEVICE.type
    assert (got_images.cpu().float() - images).abs().mean() < 0.05
    torch.testing.assert_close(got_targets.cpu(), targets)
    assert sorted(torch.cat([first.samples, *(batch.samples for batch in abandoned)]).tolist()) == list(range(37))


class Broken:
    """A kernel that works for its first launches, and then does nothing or fails."""

    def __init__(self, kernel, good_launches, error=None):
        self.kernel, self.left, self.error = kernel, good_launches, error

    def __getitem__(self, grid):
        self.left -= 1
        if self.left < 0 and self.error:
            raise self.error
        return self.kernel[grid] if self.left >= 0 else lambda *_, **__: None


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize(
    ("name", "error", "words"),
    [("sharpen", None, "after sharpness"), ("resize", RuntimeError("no C compiler\nlong log"), "no C compiler")],
)
def test_auto_falls_back_from_a_broken_kernel_with_one_line(project, monkeypatch, capsys, name, error, words):
    distill("cpu")
    monkeypatch.setattr("logitcache.replay.device.pays", lambda device: True)
    monkeypatch.setattr(kernels, name, Broken(getattr(kernels, name), 0, error))
    capsys.readouterr()
    distill("auto")
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "endering" in line or "rendered" in line]
    assert words in line and {line["render"] for line in log_lines("auto")} == {"cpu"}
    assert_same_weights("cpu", "auto")
    assert words in cli(*SAVE).stderr
    assert_same_cache("cache", "new")
    with pytest.raises(logitcache.LogitcacheError, match=f"render=device failed.*{words}"):
        distill("insisted", render="device")


def test_a_kernel_that_breaks_later_is_noticed_and_no_view_is_lost(template, monkeypatch, capsys):
    monkeypatch.setattr("logitcache.replay.device.pays", lambda device: True)
    monkeypatch.setattr(stream, "MERGED_VIEWS", 1)
    monkeypatch.setattr(kernels, "mix", Broken(kernels.mix, 3))  # the test picture and two windows
    loader, wanted = loader_of(template, aa=None), windows((ViewSpec((32, 32)),), range(5))
    rendered = ViewStream(loader, DEVICE, LoaderConfig(), repeats=True)
    pairs = zip(rendered.batches(wanted, WorkerOptions(1)), loader.batches(wanted, WorkerOptions()), strict=True)
    assert all((got.images.cpu().float() - expected.images).abs().mean() < 0.05 for got, expected in pairs)
    assert rendered.render == "cpu" and "differ from the CPU's" in capsys.readouterr().err


def test_a_changed_image_stops_the_device_renderer_too(project, monkeypatch):
    monkeypatch.setattr("logitcache.replay.device.pays", lambda device: True)
    loader = loader_of(".")
    next(Path("data/red").iterdir()).write_bytes(b"other")
    rendered = ViewStream(loader, DEVICE, LoaderConfig(), repeats=False)
    with pytest.raises(logitcache.CacheError, match="has changed"):
        list(rendered.batches(windows((ViewSpec((8, 8)),)), WorkerOptions()))
    assert rendered.render == "device"


class Hungry(torch.nn.Sequential):
    """Runs out of memory in these training steps, after its BatchNorm has seen the batch."""

    def __init__(self, calls):
        torch.manual_seed(0)
        layers = [torch.nn.BatchNorm2d(3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Dropout(0.2)]
        super().__init__(*layers, torch.nn.Linear(3, 3))
        self.failing, self.calls = calls, 0

    def forward(self, images):
        logits = super().forward(images)
        self.calls += self.training
        if self.training and self.calls in self.failing:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return logits


@pytest.mark.slow
@interpreted
def test_running_out_of_memory_shrinks_what_is_resident_and_then_names_the_setting(plain, monkeypatch, capsys):
    monkeypatch.setattr(stream, "MERGED_VIEWS", 1)
    distill("roomy", Hungry(()), render="device", workers=1)
    capsys.readouterr()
    distill("tight", Hungry({2, 8}), render="device", workers=1)
    assert capsys.readouterr().err.count("ran out of memory, so it now keeps") == 2
    assert_same_weights("roomy", "tight")
    assert [line["loss"] for line in log_lines("roomy")] == [line["loss"] for line in log_lines("tight")]
    with pytest.raises(logitcache.LogitcacheError, match=r"out of memory\. Lower -b"):
        distill("hopeless", Hungry(range(99)), render="device")
    assert "now keeps 0 B" in capsys.readouterr().err


@pytest.mark.slow
@interpreted
def test_a_run_resumes_on_the_other_renderer_with_its_own_order(plain):
    command = ["distill", "--student", "resnet10t", *STUDENT, "--epochs", "4", "--set", "log_every=1"]
    cli(*command, "--output", "whole", "--set", "views_per_decode=4")
    stop = at(Optimization, "update", 13, signal.SIGTERM)
    Command(*command, "--output", "run", "--set", "views_per_decode=4", prepare=stop).wait(130)
    Path("run/config.yaml").unlink()
    assert (
        "keeps views_per_decode=4" in cli(*command, "--output", "run", *ON_DEVICE, "--set", "views_per_decode=2").stderr
    )
    assert [line["render"] for line in log_lines("run")] == ["cpu"] * 13 + ["device"] * 7
    assert [line["teacher_acc"] for line in log_lines("run")] == [line["teacher_acc"] for line in log_lines("whole")]
    assert_same_weights("whole", "run", 0.01)


def test_render_device_is_refused_where_it_cannot_run(project, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for command in (SAVE, ["distill", "--student", "resnet10t", *STUDENT]):
        assert "need a CUDA device" in cli(*command, "--set", "render=device", status=2).stderr
    assert not Path("new").exists() and not Path("runs").exists()


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from logitcache.replay.device import kernels, launch
from logitcache.replay.device.program import Launch

for name, kernel in vars(kernels).items():
    if isinstance(kernel, triton.JITFunction) and not name.startswith("_"):
        fixed = launch.geometry(Launch(name, (), 0, 1, 1), (224, 224))[1]
        types = {"table": "*i64", "first": "i32", "count": "i32", **dict.fromkeys(fixed, "constexpr")}
        source = ASTSource(kernel, {argument: types.get(argument, "*u8") for argument in kernel.arg_names}, fixed)
        for capability in (80, 90):
            assert triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"]
        print(name)
"""


@pytest.mark.slow
def test_every_kernel_compiles_for_sm_80_and_sm_90(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", COMPILE], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["resize", "measure", "look_up", "saturate", "sharpen", "warp", "mix"]
