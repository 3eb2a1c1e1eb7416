"""Caches that version 0.1.0 saved, with teachers that it handled rightly and wrongly."""

import tarfile
from pathlib import Path

import pytest
import torch
from support import AS_RELEASED, cli, kinds

from logitcache.cache.manifest import Manifest

# A teacher's fingerprint covers the names of its weights, and older versions of transformers have other names.
pytest.importorskip("transformers", minversion="5.27")

CODE = {
    "softmax": "py:colour_models:with_softmax",
    "timm_order": "py:colour_models:teacher",
    "torchvision_order": "py:colour_models:in_torchvisions_order",
    "stated_mean": "py:colour_models:network@teachers/stated_mean.pth",
    "two_models": "py:colour_models:network@teachers/two_models.pth",
}


@pytest.fixture(autouse=True)
def old_caches(empty):
    with tarfile.open(Path(__file__).with_name("old_caches.tar.xz")) as archive:
        archive.extractall(filter="data")


def options(name):
    """A cache remembers its teacher, unless that is code."""
    return ["--cache", f"caches/{name}", *(["--teacher", CODE[name]] if name in CODE else [])]


def distil(name):
    cli("distill", "--cache", f"caches/{name}", "--student", "py:colour_models:network", "--epochs", 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["bgr", "scaled", "softmax", "stated_mean", "swin"])
def test_a_cache_with_wrong_targets_fails_the_check_and_is_not_extended_but_still_distils(name):
    assert list(kinds(*options(name))) == ["different_teacher"]
    before = {path: path.read_bytes() for path in Path("caches", name).rglob("*") if path.is_file()}
    assert "different teacher" in cli("save", *options(name), "--epochs", 2, status=3).stderr
    assert before == {path: path.read_bytes() for path in Path("caches", name).rglob("*") if path.is_file()}
    distil(name)


@pytest.mark.filterwarnings("ignore")
def test_a_fault_that_the_built_in_picture_hides_shows_in_the_replayed_views():
    assert list(kinds(*options("swinv2"))) == ["different_targets"]
    distil("swinv2")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["multi_label", "torchvision_order"])
def test_a_cache_that_misread_right_targets_passes_and_distils(name):
    """They are what `task=single`, and a class map in timm's order, give today."""
    assert cli("check", *options(name)).json["ok"]
    distil(name)


@pytest.mark.parametrize("name", ["vit", "timm_order", "two_models"])
def test_a_sound_cache_passes_and_grows(name):
    assert cli("save", *options(name), "--epochs", 2).json["epochs"] == 2
    assert cli("check", *options(name)).json["ok"]


@pytest.mark.parametrize(
    ("name", "teacher", "source"),
    [("vit", "teachers/vit", "--unlabelled"), ("timm_order", CODE["timm_order"], "--data")],
)
def test_a_sound_cache_gets_the_same_id_today(name, teacher, source):
    cli("save", "--teacher", teacher, source, "data", "--epochs", 0, *AS_RELEASED)
    assert Manifest.read(Path("cache")).id == Manifest.read(Path("caches", name)).id


def test_another_mean_is_another_teacher():
    assert list(kinds(*options("vit"), "--set", "teacher_mean=[0,0,0]")) == ["different_teacher"]


def test_of_several_models_in_a_file_the_caches_own_is_taken_whatever_its_key():
    models = torch.load("teachers/two_models.pth")
    torch.save({"model_ema": models["teacher"], "last": models["model"]}, "teachers/two_models.pth")
    assert cli("check", *options("two_models")).json["ok"]
