"""Loading teachers, matching their classes, and refusing the useless ones."""

import argparse
import json
import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from support import CLASSES, TINY, assert_same_cache, cli, kinds, make_images, make_teacher, plain_timm, views
from timm.data import ImageNetInfo

import logitcache
from logitcache.models import loading, weights
from logitcache.models.classes import class_map, imagenet, matching
from logitcache.models.teachers import fuse_bn

SAVE = ["save", "--data", "data", "--cache", "new", "--epochs", "1", "--teacher"]
IDS = ImageNetInfo("imagenet-1k").label_names()
IMAGENET = matching.Outputs("a model", 1000, imagenet.class_names(None, 1000))


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"state_dict": prefixed(state, "module."), "args": argparse.Namespace(lr=1), "epoch": 3},
        lambda state: {"model": prefixed(state, "module._orig_mod.")},
        lambda state: {"model": {k: v * 0 for k, v in state.items()}, "model_ema": state},
        lambda state: {
            "state_dict": {},
            "state_dict_ema": {"n_averaged": torch.tensor(3), **prefixed(state, "module.")},
        },
    ],
)
def test_checkpoint_files_load_with_their_head_size(template, empty, wrap):
    torch.save(wrap(load_file(template / "teacher/model.safetensors")), "w.pth")
    model = loading.load("resnet10t@w.pth", TINY)
    assert weights.fingerprint(model.module) == weights.fingerprint(loading.load(template / "teacher").module)


def test_a_checkpoint_teacher_is_remembered_with_its_preprocessing(project):
    settings = ["teacher_mean=[0.4,0.5,0.6]", "teacher_std=[0.25,0.25,0.25]", f"teacher_kwargs={json.dumps(TINY)}"]
    options = [part for setting in settings for part in ("--set", setting)]
    cli(*SAVE, "resnet10t@teacher/model.safetensors", "--img-size", "32", "--topk", "2", "--epochs", "5", *options)
    assert_same_cache("cache", "new")
    assert cli("check", "--cache", "new").json["ok"]
    assert "mean" in kinds("--cache", "new", "--set", "teacher_mean=[0.5,0.5,0.5]")["different_teacher"]
    assert "same weights" in kinds("--set", "teacher_kwargs.act_layer=tanh")["different_teacher"]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_pickled_code_is_never_run(project):
    torch.save({"state_dict": Trap()}, "w.pth")
    assert "run code" in cli(*SAVE, "resnet10t@w.pth", status=2).stderr
    assert not Path("sprung").exists()


def edit_weights(change):
    save_file(change(load_file("teacher/model.safetensors")), "changed")
    os.replace("changed", "teacher/model.safetensors")


def test_a_head_that_would_be_random_is_refused(project):
    config = json.loads(Path("teacher/config.json").read_text())
    Path("teacher/config.json").write_text(json.dumps(config | {"model_args": {**TINY, "num_classes": 4}}))
    assert "fc.weight" in cli(*SAVE, "teacher", status=2).stderr
    Path("teacher/config.json").write_text(json.dumps(config))
    assert "num_classes" in cli(*SAVE, "teacher", "--set", "teacher_kwargs.num_classes=5", status=2).stderr
    edit_weights(lambda state: {key: value for key, value in state.items() if not key.startswith("fc.")})
    assert "stay random" in cli(*SAVE, "teacher", status=2).stderr
    assert "pretrained" in cli(*SAVE, "resnet200", status=1).stderr  # timm has no weights for it
    assert "resnet50@teacher/model.safetensors" in cli(*SAVE, "teacher/model.safetensors", status=2).stderr


def test_non_finite_logits_stop_save(project):
    edit_weights(lambda state: state | {"fc.bias": torch.tensor([0, torch.nan, 0])})
    assert "not finite" in cli(*SAVE, "teacher", status=1).stderr and not Path("new/manifest.msgpack").exists()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_fail_later_are_not_stored(project, value):
    class Failing(torch.nn.Module):
        calls = 0

        def forward(self, images):
            self.calls += len(images) == 37
            return images.mean((2, 3)) + torch.tensor([0, 0, value if self.calls > 2 else 0])

    config = logitcache.SaveConfig(teacher=logitcache.Teacher(Failing(), 16), unlabelled="data", cache="new", epochs=4)
    with pytest.raises(logitcache.LogitcacheError, match="not finite"):
        logitcache.save(config)
    assert logitcache.Cache("new").epochs == 2


def test_other_names_are_paired_in_order_only_if_the_labels_confirm_it(project):
    make_teacher("shuffled", ["x", "y", "z"], trained=True)
    assert "gets right: 37 in" in cli(*SAVE, "shuffled", "--cache", "in order").stderr
    make_teacher("guessing", ["x", "y", "z"])
    assert "do not confirm" in cli("eval", "--model", "guessing", "--data", "data", status=1).stderr
    for old, new in zip(CLASSES, "bca"):
        Path("data", old).rename(Path("data", new))
    assert "another order" in cli(*SAVE, "shuffled", "--cache", "few", status=1).stderr
    make_images("data", 120, seed=2, classes=list("bca"))
    assert "another order" in cli(*SAVE, "shuffled", status=1).stderr
    assert cli(*SAVE, "shuffled", "--set", "trust_teacher=true", "--cache", "trusted").json["records"] == 157
    Path("map.csv").write_text("b,x\nc,y\na,z\n")
    assert "warning" not in cli(*SAVE, "shuffled", "--class-map", "map.csv").stderr
    assert "class_map" in cli("save", "--cache", "trusted", "--class-map", "map.csv", status=3).stderr


def test_22k_logits_are_projected_onto_the_datas_classes_before_top_k(empty):
    names = [IDS[0], IDS[500], "n04399382", IDS[999]]  # ImageNet-22k lacks the third
    make_images("data", 8, classes=names)
    make_teacher("teacher", 21_841, sharpness=10)
    assert "n04399382" in cli(*SAVE, "teacher").stderr
    images, targets = views("new", 0)
    known = ImageNetInfo("imagenet-22k").label_names()
    expected = plain_timm("teacher", images)[:, [known.index(names[n]) for n in (0, 1, 3)]]
    torch.testing.assert_close(targets[:, [0, 1, 3]], expected / expected.sum(1, keepdim=True), atol=1e-3, rtol=0)
    assert logitcache.Cache("new").topk == 3 and not targets[:, 2].any()
    cli(*SAVE, "teacher", "--classes", "teacher", "--cache", "all")
    (batch,) = logitcache.Cache("all").loader(0)
    assert set(batch.labels.tolist()) == {-1, *(known.index(names[n]) for n in (0, 1, 3))}


def test_names_resolve_by_id_lemma_or_number():
    assert matching.match([IDS[7], "Great_White_Shark", "tench"], IMAGENET) == {
        IDS[7]: [7],
        "Great_White_Shark": [2],
        "tench": [0],
    }
    assert matching.match(["7", "010"], IMAGENET) == {"7": [7], "010": [10]}
    assert matching.match(["crane", "tench"], IMAGENET) == {"tench": [0]}  # the bird or the machine?
    assert imagenet.class_names(list(ImageNetInfo("imagenet-1k").label_descriptions(detailed=True)), 1000) == IDS
    assert imagenet.class_names([f"part {n}" for n in range(1000)], 1000)[0] == "part 0"
    with pytest.raises(logitcache.ConfigError, match=r"logitcache train.*--class-map.*--classes teacher"):
        matching.plan(["tench", "my dog"], [IMAGENET], "data", None)
    with pytest.raises(logitcache.ConfigError, match="not among"):  # the known name shows that the order is wrong
        matching.plan(["a", "b", "c"], [matching.Outputs("m", 3, ["b", "x", "y"])], "data", None)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("map.csv", f"fish,tench\nfish,1\nbird,{IDS[7]}\nno,-1\n"),
        (
            "map.csv",
            '\ufeffOur classes\r\n\r\nours;theirs\r\nfish;"tench, Tinca tinca";goldfish\r\nbird;7\r\nno;-\r\nelk;9',
        ),
        ("map.yaml", "fish: [tench, 1]\nbird: cock\nno:\n"),
        ("map.json", '{"fish": [0, 1], "bird": 7, "no": null}'),
    ],
)
def test_class_maps(empty, name, content):
    Path(name).write_text(content, newline="")
    assert matching.match(["bird", "fish", "no"], IMAGENET, Path(name)) == {"bird": [7], "fish": [0, 1], "no": []}


def test_one_column_class_maps_and_bad_ones(empty):
    def matched(text, outputs):
        Path("map.txt").write_text(text)
        return matching.match(["a", "b"], outputs, Path("map.txt"))

    assert matched("7\n-1\n", IMAGENET) == {"a": [7], "b": []}
    assert matched("x\nb\na\n", matching.Outputs("m", 3, None)) == {"a": [2], "b": [1]}
    misspelt = [(f"a,1\n{name},2\nb,3\n", "the data's class is 'a'") for name in ("A", "a.", "\uff41")]
    for text, words in [("a,unicorn\n", "unicorn"), ("a,1000\n", "1000"), ("x,1\n", "maps none"), *misspelt]:
        with pytest.raises(logitcache.ConfigError, match=words):
            matched(text, IMAGENET)


@pytest.mark.parametrize("data_classes", [[], ["a", "b"]])
def test_an_empty_class_map_is_refused(empty, data_classes):
    Path("map.csv").write_text("")
    with pytest.raises(logitcache.ConfigError, match="maps none"):
        class_map.read(Path("map.csv"), data_classes, 5)


def test_merged_classes_add_their_probabilities(project):
    make_teacher("fine", 5, sharpness=10)
    Path("map.yaml").write_text("{blue: [0, 3], green: 4, red: 1}")
    cli(*SAVE, "fine", "--class-map", "map.yaml", "--set", "trust_teacher=true")
    images, targets = views("new", 0)
    dense = plain_timm("fine", images)
    expected = torch.stack([dense[:, 0] + dense[:, 3], dense[:, 4], dense[:, 1]], 1) / (1 - dense[:, 2:3])
    torch.testing.assert_close(targets, expected, atol=1e-3, rtol=0)


def test_an_ensemble_is_the_mean_of_teachers_with_their_own_size_and_order(project):
    make_teacher("second", ["red", "cyan", "blue", "green"], size=48, mean=(0.1, 0.2, 0.3), sharpness=5)
    cli(*SAVE, "teacher", "--teacher", "second", "-j", "1")
    images, targets = views("new", 0)
    second = plain_timm("second", views("new", 0, img_size=48)[0])[:, [2, 3, 0]]
    expected = (plain_timm("teacher", images) + second / second.sum(1, keepdim=True)) / 2
    torch.testing.assert_close(targets, expected, atol=1e-3, rtol=0)
    assert cli("check", "--cache", "new").json["ok"] and "different_teacher" in kinds(
        "--cache", "new", "--teacher", "teacher"
    )


def test_a_factory_is_imported_when_typed(project):
    Path("my_models.py").write_text(
        "import torch, logitcache\n"
        "pool = [torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]\n"
        "def teacher(): return logitcache.Teacher(torch.nn.Sequential(*pool), 16, classes=['red', 'green', 'blue'])\n"
        "def student(num_classes=3): return torch.nn.Sequential(*pool, torch.nn.Linear(3, num_classes))\n"
    )
    cli(*SAVE, "py:my_models:teacher")
    assert cli("check", "--cache", "new", "--teacher", "py:my_models:teacher").json["ok"]
    result = cli(
        "distill", "--student", "py:my_models:student", "--cache", "new", "--val", "val", "--output", "run"
    ).json
    assert cli("eval", "--model", "py:my_models:student@run/model", "--data", "val").json["loss"] == pytest.approx(
        result["loss"]
    )
    assert "py:module:factory@" in cli("eval", "--model", "run", "--data", "val", status=2).stderr


@pytest.mark.slow
def test_a_transformer_at_another_size(project):
    model = timm.create_model("test_vit", num_classes=3)
    save_file(model.state_dict(), "vit.safetensors")
    # Random weights may sort the colours in another order by chance.
    cli(*SAVE, "test_vit@vit.safetensors", "--img-size", "32", "--set", "trust_teacher=true")
    assert cli("check", "--cache", "new").json["ok"]
    cli("distill", "--student", "test_vit@vit.safetensors", "--cache", "new", "--img-size", "48", "--output", "run")
    assert timm.create_model("local-dir:run/model", pretrained=True)(torch.zeros(1, 3, 48, 48)).shape == (1, 3)


@pytest.mark.slow
def test_the_onnx_backend_stores_the_same(project):
    pytest.importorskip("onnxruntime")
    cli(*SAVE, "teacher", "--topk", "2", "--set", "backend=onnx")
    np.testing.assert_allclose(logitcache.Cache("new").records(0).probs, logitcache.Cache().records(0).probs, atol=1e-3)


class Misleading(torch.nn.Module):
    """Its convolution and BatchNorm are neighbours, but run the other way round."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3)
        self.norm.running_mean += 1

    def forward(self, images):
        return self.conv(self.norm(images)).mean((2, 3))


def test_batchnorm_is_folded_only_where_that_changes_nothing(template):
    teacher, misleading = loading.load(template / "teacher"), loading.load(Misleading())
    before = weights.fingerprint(teacher.module)
    left = [name for name, layer in fuse_bn.folded(teacher).named_modules() if hasattr(layer, "running_var")]
    assert left == ["bn1"]  # which follows a block, not a convolution
    assert weights.fingerprint(teacher.module) == before and fuse_bn.folded(misleading) is misleading.module


def test_one_class_alone_can_vouch_for_a_teacher(project):
    make_images("single", 150, classes=["blue"])
    make_images("single", 40, seed=1, classes=["x", "blue"])  # some of these are not blue
    assert "chance" not in cli(*SAVE, "teacher", "--data", "single", "--classes", "teacher", "--epochs", "0").stderr
