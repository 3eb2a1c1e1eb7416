"""Caches that version 0.1.0 saved, with teachers that it handled rightly and wrongly."""

import tarfile
from pathlib import Path

import pytest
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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("bgr", "swapping red and blue"),
        ("scaled", "scaling the pixels"),
        ("multi_label", "softmax to a multi-label"),
        ("softmax", "softmax to the teacher's probabilities"),
        ("stated_mean", "ignored the mean and std"),
        ("swin", "windows"),
        ("swinv2", "windows"),
        ("torchvision_order", "torchvision's order"),
    ],
)
def test_a_faulty_cache_is_named_and_not_extended_but_still_distils(name, fault):
    problems = kinds(*options(name))
    assert list(problems) == ["faulty_teacher"] and fault in problems["faulty_teacher"]
    before = {path: path.read_bytes() for path in Path("caches", name).rglob("*") if path.is_file()}
    assert fault in cli("save", *options(name), "--epochs", 2, status=3).stderr
    assert before == {path: path.read_bytes() for path in Path("caches", name).rglob("*") if path.is_file()}
    cli("distill", "--cache", f"caches/{name}", "--student", "py:colour_models:network", "--epochs", 1)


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


def test_another_mean_is_no_old_fault():
    assert list(kinds(*options("vit"), "--set", "teacher_mean=[0,0,0]")) == ["different_teacher"]
