"""A dear teacher sees each image once, and is checked against its plain self."""

import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import CLASSES, STUDENT, Command, assert_same_weights, at, cli, kinds, make_images, make_transformer, views
from torch import nn

import logitcache
from logitcache.cache.manifest import Manifest
from logitcache.models import arithmetic, loading
from logitcache.replay import open_cache
from logitcache.replay.pairing import Views
from logitcache.replay.plan import Window
from logitcache.runtime import devices
from logitcache.runtime.processes import WorkerOptions
from logitcache.stages.distill.plain_targets import PlainTargets
from logitcache.targets.store import TargetStore
from logitcache.training.step.optimization import Optimization

SAVE = ["save", "--teacher", "teacher", "--data", "data", "--cache", "new"]
DISTILL = ["distill", "--student", "resnet10t", *STUDENT, "--cache", "new"]


@pytest.fixture
def dear(project, monkeypatch):
    monkeypatch.setattr("logitcache.models.arithmetic.DEAR_MACS", 1)


@pytest.fixture
def bf16(project, monkeypatch):
    """Every model counts as one that gains from bf16, which torch emulates where the processor has none."""
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(arithmetic, "FEWEST_MACS", 0)
    monkeypatch.setattr(arithmetic, "DENSE_MACS_PER_OUTPUT", 0)


def test_a_dear_teacher_sees_each_whole_image_once(dear):
    assert cli(*SAVE).json["records"] == 37 and cli("check", "--cache", "new").json["ok"]
    for key, view in zip(logitcache.Cache("new").keys, views("new", 0)[0]):
        whole = np.asarray(Image.open(Path("data", key)).resize((32, 32), Image.Resampling.BOX), float)
        assert np.abs(view.permute(1, 2, 0).numpy() - whole).mean() < 3
    assert "augment=mild" in cli(*SAVE, "--epochs", "2", status=2).stderr
    assert cli("plan", *SAVE[1:5]).json["epochs"] == 1


@pytest.mark.parametrize("asking", [["--epochs", "2"], ["-c", "gentle", "--epochs", "1"], ["--set", "augment=mild"]])
def test_augmented_views_can_be_asked_for(dear, asking):
    cli(*SAVE, *asking)
    assert not Manifest.read(Path("new")).recipe.is_plain


def test_a_teacher_that_tells_left_from_right_sees_the_flips(dear):
    class Sides(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(32, 2)
            self.head.weight.data = torch.stack([torch.linspace(-9, 9, 32), torch.linspace(9, -9, 32)])

        def forward(self, images):
            return self.head(images.mean((1, 2)))

    logitcache.save(
        logitcache.SaveConfig(teacher=logitcache.Teacher(Sides(), 32), unlabelled="data", cache="new", epochs=1)
    )
    assert Manifest.read(Path("new")).recipe.hflip == 0.5


def test_a_student_of_a_plain_cache_needs_no_teacher_and_resumes(dear):
    make_images("photos", 120, seed=4)
    cli("save", "--teacher", "teacher", "--unlabelled", "photos", "--cache", "new")
    Path("teacher").rename("gone")
    command = [*DISTILL, "--epochs", "10", "--set", "mix_prob=0.5"]
    result = cli(*command, "--output", "whole").json
    assert (result["validation_images"], result["agreement_on"]) == (12, "validation") and result["agreement"] > 90
    Command(*command, "--output", "run", prepare=at(Optimization, "update", 20, signal.SIGTERM)).wait(130)
    cli(*command, "--output", "run")
    assert_same_weights("run", "whole")


@pytest.mark.parametrize("task", ["single", "multilabel"])
def test_a_mixed_view_gets_its_images_answers_in_its_ratio(dear, task):
    cli("save", "--teacher", "teacher", "--unlabelled", "data", "--cache", "new", "--set", f"task={task}")
    store, (stored,) = TargetStore(Path("new")), logitcache.Cache("new").loader(0)
    answers, embeddings = (each[stored.samples.argsort()] for each in (stored.soft_targets(2), stored.embeddings()))
    loader = open_cache.view_loader(store, open_cache.find_images(store, None, ()))
    fresh = loader.with_recipe(loader.recipe.model_copy(update={"mixup": 1.0, "mix_prob": 0.7}))
    (batch,) = fresh.batches([Window([Views.of(3, np.arange(37))], (fresh.spec(),))], WorkerOptions())
    said, share = (
        PlainTargets(store, loader, 0, "shaped", torch.device("cpu")).of_views(batch, 2),
        batch.mix_ratio[:, None],
    )
    got = (said.log_probs / 2).softmax(1) if task == "single" else (said.log_odds / 2).sigmoid()
    assert 10 < (share < 1).sum() < 37
    torch.testing.assert_close(got, share * answers[batch.samples] + (1 - share) * answers[batch.partners])
    expected = share * embeddings[batch.samples] + (1 - share) * embeddings[batch.partners]
    torch.testing.assert_close(said.embeddings, expected)


class Fragile(nn.Module):
    """It tells the colour from 24 px up, and gets it wrong below."""

    def forward(self, images):
        return 9 * images.mean((2, 3)).flip(1) * (1 if images.shape[-1] >= 24 else -1)


@pytest.mark.parametrize("source", ["data", "unlabelled"])
def test_a_teacher_that_is_far_worse_at_another_size_is_stopped(project, source):
    def save(cache, size, **keys):
        teacher = logitcache.Teacher(Fragile(), 32, classes=CLASSES)
        logitcache.save(
            logitcache.SaveConfig(teacher=teacher, cache=cache, img_size=size, epochs=1, **{source: "data"}, **keys)
        )

    with pytest.raises(logitcache.LogitcacheError, match=r"far worse at 16x16 than at its own 32x32.*trust_teacher"):
        save("new", 16)
    assert not Path("new").exists()
    save("trusted", 16, trust_teacher=True)
    save("fine", 24)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet18", "bf16"),
        ("vit_tiny_patch16_224", "bf16"),
        ("mobilenetv3_large_100", "fp32"),
        ("efficientnet_b0", "fp32"),
    ],
)
def test_bf16_is_for_dense_networks(name, expected):
    compute = devices.Compute(torch.device("cpu"), "fp32", WorkerOptions(), ("bf16", "int8"))
    assert arithmetic.fastest([loading.load(name, pretrained=False)], compute).precision == expected


def test_check_is_as_sharp_in_a_caches_own_bf16_as_in_fp32(bf16, monkeypatch):
    make_transformer("vit", 64)
    assert (
        "in bf16" in cli("save", "--teacher", "vit", "--unlabelled", "data", "--cache", "new", "--epochs", "1").stderr
    )
    for batch in ("1", "32"):
        result = cli("check", "--cache", "new", "-b", batch).json
        assert result["embedding_error"] < 5e-4 and not result["unverified"]
    assert "own arithmetic" in cli("check", "--cache", "new", "--set", "precision=fp32").json["unverified"][0]

    forward = logitcache.models.model.Normalize.forward  # a drift that bf16's usual limits let through
    monkeypatch.setattr(
        logitcache.models.model.Normalize,
        "forward",
        lambda self, images: forward(self, images) + 0.04 * (len(images) > 1),
    )
    assert "different_targets" in kinds("--cache", "new")
    assert cli("check", "--cache", "new", "--set", "micro_batch=4").json["ok"]
    cli("save", "--cache", "new", "--epochs", "2", "--set", "micro_batch=4")
    assert "different arithmetic" in cli("check", "--cache", "new").json["unverified"][0]


def test_a_teacher_that_bf16_would_change_stays_in_fp32(bf16):
    class Delicate(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(3, 3)
            nn.init.eye_(self.head.weight)

        def forward(self, images):
            return 5 * self.head((images.mean((2, 3)) + 1000) - 1000)

    logitcache.save(
        logitcache.SaveConfig(teacher=logitcache.Teacher(Delicate(), 32), unlabelled="data", cache="new", epochs=1)
    )
    assert Manifest.read(Path("new")).precision == "fp32"


def test_a_cache_and_a_run_keep_their_arithmetic(bf16, monkeypatch):
    student = ["distill", "--student", "resnet10t", *STUDENT]
    assert "in fp32" in cli("save", "--epochs", "6").stderr
    assert "cpu, bf16" in cli(*student, "--epochs", "1").stderr
    monkeypatch.setattr(arithmetic, "FEWEST_MACS", 1e30)
    assert "cpu, bf16" in cli(*student, "--epochs", "2").stderr
