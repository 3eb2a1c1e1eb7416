"""`--other`: a class for what is none of the others."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import CLASSES, cli, make_images, picture

import logitcache
from logitcache.cache.manifest import Manifest
from logitcache.config.prompts import prompts_of
from logitcache.config.teacher import PromptConfig
from logitcache.models import loading
from logitcache.models.classes.catch_all import threshold
from logitcache.models.teachers import zero_shot


def make_nothing(folder):
    generator = np.random.default_rng(5)
    Path(folder).mkdir(parents=True)
    for name, pixels in {
        "black": 0,
        "white": 255,
        "grey": 128,
        "noise": generator.integers(0, 256, (32, 32, 3)),
    }.items():
        Image.fromarray(np.full((32, 32, 3), pixels, np.uint8)).save(f"{folder}/{name}.png")


@pytest.mark.parametrize("given", ["a,b", "a,b,none of these", "none of these,a,b", {"a": None, "b": None}])
def test_the_catch_all_comes_last_and_its_name_is_no_prompt(given):
    prompts = prompts_of(PromptConfig(class_names=given, other="none of these"))
    assert (prompts.names, prompts.descriptions) == (["a", "b", "none of these"], [["a"], ["b"], []])
    assert prompts_of(PromptConfig(), prompts) == prompts
    assert prompts_of(PromptConfig(other=None), prompts).names == ["a", "b"]
    assert prompts_of(PromptConfig(other="rest"), prompts).names == ["a", "b", "rest"]


def test_things_near_a_class_are_not_foreign():
    things = torch.randn(200, 512, generator=torch.Generator().manual_seed(0)) + 3  # all share a direction
    assert torch.nonzero(~zero_shot._foreign(things, things[[7, 9]] + 0.3 * things[[0, 1]] - 0.9))[:, 0].tolist()[
        -2:
    ] == [7, 9]


@pytest.mark.parametrize("loss", [1, 5])
def test_the_threshold_costs_new_images_what_was_asked(loss):
    generator = torch.Generator().manual_seed(0)
    labels, lost = torch.zeros(300, dtype=torch.int64), []
    for _ in range(200):
        held, new = torch.randn(2, 300, 3, generator=generator) + torch.tensor([9.0, 0, 0])
        new[:, 2] += threshold(held, labels, 2, loss)
        lost.append(100 * (new.argmax(1) == 2).float().mean())
    assert np.mean(lost) == pytest.approx(loss, rel=0.15)
    assert 0 < threshold(held[:5], labels[:5], 2, 1) < 1  # five images prove little


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_a_teacher_from_names_scores_its_catch_all_by_the_best_match(project, family):
    from text_image import make_text_image

    make_text_image("towers", family)
    Path("names.yaml").write_text("blue:\ngreen:\nred:\nrest: [sky, grass]")
    named = ["--class-names", "names.yaml", "--other", "rest"]
    cli("save", "--teacher", "towers", *named, "--unlabelled", "data", "--cache", "named", "--epochs", 1)
    manifest = Manifest.read(Path("named"))
    assert (manifest.classes, manifest.other, manifest.format) == ([*CLASSES, "rest"], "rest", 3)
    assert cli("check", "--cache", "named").json["ok"]
    assert "different teacher" in cli("check", "--cache", "named", "--set", "other=null", status=3).stdout

    tower = loading.load("towers")
    teacher = zero_shot.classifier(tower, manifest.teachers[0].prompts, torch.device("cpu"))
    alone = zero_shot.classifier(tower, prompts_of(PromptConfig(class_names="blue,green,red,sky,grass")), "cpu")
    got, each = (model.try_on(tower.examples()) for model in (teacher, alone))
    torch.testing.assert_close(got[:, :3], each[:, :3])
    assert (got[:, 3] >= each[:, 3:].amax(1) - 1e-5).all() and teacher.module.head.linear.out_features > 100

    probe = ["train", "-c", "probe", "--model", "towers", *named, "--data", "data", "--set", "trust_data=true"]
    cli(*probe, "--output", "probe")
    cli("save", "--from", "named", "--teacher", "probe", "--data", "data", "--cache", "probed")
    assert Manifest.read(Path("probed")).other == "rest" and cli("check", "--cache", "probed").json["ok"]
    assert cli("inspect", "--cache", "probed").json["labelled"] == 37
    assert (
        len(cli("predict", "--model", "towers", *named, "--data", "val", "--topk", 9).json["predictions"][0]["classes"])
        == 4
    )


def test_a_student_rejects_foreign_and_empty_pictures_and_so_does_its_file(project):
    pytest.importorskip("onnxruntime")
    make_images("known", 330, seed=4)
    shutil.move("known/red", "reds")
    make_nothing("test/nothing")
    for name in CLASSES:
        shutil.copytree(f"val/{name}", f"test/{name}")
    for path in sorted(Path("reds").iterdir())[:30]:
        Path("known/rest").mkdir(exist_ok=True)
        shutil.copy(path, "known/rest")
    cli("train", "-c", "probe", "--model", "teacher", "--data", "known", "--other", "rest", "--output", "probe")
    cli("save", "--teacher", "probe", "--data", "known", "--cache", "c", "--set", "augment=plain")
    distill = ["distill", "--cache", "c", "--student", "resnet10t", "--img-size", 32, "--epochs", 3, "--output", "s"]
    distill += ["--set", "model_kwargs={channels: [8, 16, 32, 128], stem_width: 8}", "-b", 16]
    cli(*distill)
    cli("export", "--model", "s", "--output", "s.onnx")
    result = cli("eval", "--model", "s.onnx", "--data", "test")
    assert result.json["false_accepts"] == 0 and result.json["images"] == 16 and result.json["top1"] > 85
    assert "nothing, red" in result.stderr
    compared = cli("compare", "--model", "s.onnx", "--data", "test", "--set", "timing_seconds=0.05").json
    assert compared["models"][0]["false_accepts"] == 0

    # The threshold is all that `other_loss` moves, so a finished run takes another.
    again = cli(*distill, "--set", "other_loss=40")
    assert 55 < again.json["top1"] < 75


def test_a_probe_needs_no_example_of_its_catch_all(project):
    make_images("many", 300, seed=4)
    cli("train", "-c", "probe", "--model", "teacher", "--data", "many", "--other", "rest", "--output", "probe")
    generator = np.random.default_rng(0)
    Path("val/between").mkdir()
    for n in range(6):
        Image.blend(picture(generator, 0), picture(generator, 1), 0.5).save(f"val/between/{n}.png")
    result = cli("eval", "--model", "probe", "--data", "val").json
    assert result["false_accepts"] < 50 and min(result["recall"][name] for name in CLASSES) >= 75


def test_a_catch_all_that_cannot_be_had_is_refused(project):
    assert (
        "-c probe --other"
        in cli("save", "--teacher", "teacher", "--data", "data", "--cache", "c", "--other", "x", status=2).stderr
    )
    assert "no class 'x'" in cli("eval", "--model", "teacher", "--data", "val", "--other", "x", status=2).stderr
    assert "-c probe" in cli("train", "--model", "resnet10t", "--data", "data", "--other", "x", status=2).stderr
    assert "other: the cache has None" in cli("save", "--other", "red", status=3).stderr
    with pytest.raises(logitcache.ConfigError, match="--other"):
        logitcache.BuildConfig(data="data", output="m.onnx", negatives="val")
