"""Presets, overrides and YAML as people write it."""

from pathlib import Path

import pytest
from support import STUDENT, cli, make_teacher

import logitcache
from logitcache.config import presets
from logitcache.config.commands import COMMANDS

REQUIRED = {"student": "x", "model": "x", "data": "x", "output": "x.onnx"}


def distill(*names, overrides=(), **flags):
    return presets.build("distill", names, overrides, student="x", **flags)


def test_defaults_then_presets_then_overrides_then_flags(empty):
    Path("a.yaml").write_text(
        "epochs: 1\nseed: 1\nlr: 1\ntopk: 3\nmodel_kwargs: {a: 1}\ndistill: {seed: 2}\nsave: {seed: 9}"
    )
    Path("b.yaml").write_text("lr: 2\nhflip: 1\nmodel_kwargs: {b: 2}")
    config = distill("a.yaml", "b.yaml", "gentle", overrides=["model_kwargs.c=[3]", "epochs=4", "aa=null"], epochs="5")
    assert (config.epochs, config.seed, config.lr, config.hflip, config.aa) == (5, 2, 2, 0, None)
    assert config.model_kwargs == {"a": 1, "b": 2, "c": [3]}


@pytest.mark.parametrize(
    "content",
    [
        b"lr: 1e-3\nfreeze_bn: true\nmodel_kwargs: {drop_rate: 1e-1}\n",
        b"\xef\xbb\xbf---\r\n#\r\n\r\nlr: 1.0E-3\r\nfreeze_bn: yes\r\nmodel_kwargs:\r\n  drop_rate: .1\r\nsave:\r\n",
        "lr: '0.001'\nfreeze_bn: True\nmodel_kwargs: {drop_rate: 0.1}".encode("utf-16"),
    ],
)
def test_yaml_as_editors_write_it(empty, content):
    Path("a.yaml").write_bytes(content)
    assert distill("a.yaml") == distill(lr=0.001, freeze_bn=True, model_kwargs={"drop_rate": 0.1})


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("temprature: 2", "Did you mean 'temperature'"),
        ("distil: {lr: 1}", "Did you mean 'distill'"),
        ("save: {lr: 1}", "section 'save'"),
        ("lr: 1\nlr: 2", "line 2.*twice"),
        ("lr: [1\nseed: 2", "line 2"),
        ("- lr", "key: value"),
        ("lr: fast", "Bad value for 'lr'"),
        ("lr: .nan", "Bad value for 'lr'"),
        ("scale: [1, 0.5]", "low <= high"),
        ("aa: original", "rand-m9"),
        ("aa_ops: [rotat]", "Did you mean 'rotate'"),
        ("img_size: 224x", "192x256"),
        ("lr: !!python/object/apply:os.mkdir [sprung]", "not valid YAML"),
        pytest.param("lr: " + "[" * 5000, "limit", id="deep"),
        pytest.param(BOMB, "limit", id="aliases"),
        ("model_kwargs: &a {b: *a}", "limit"),
        pytest.param("#" * (1 << 21), "limit", id="long"),
    ],
)
def test_bad_presets_name_the_cause(empty, content, words):
    Path("a.yaml").write_text(content)
    with pytest.raises(logitcache.ConfigError, match=words):
        distill("a.yaml")


def test_weights_and_arguments_of_objectives_merge_in_any_order():
    overrides = ["extra_objectives.auxiliary.layer=x", "extra_objectives.moco.queue=4", "extra_objectives.moco=2"]
    merged = distill("auxiliary", overrides=overrides).extra_objectives
    assert merged == {"auxiliary": {"weight": 0.4, "layer": "x"}, "moco": {"weight": 2, "queue": 4}}


def test_settings_that_would_do_nothing_are_named(project):
    assert "changes nothing" in cli("distill", "-c", "simclr", status=2).stderr
    train = ["train", "--model", "resnet10t", "--data", "data/red", "--set"]
    assert "-c simclr" in cli(*train, "label_weight=0", status=2).stderr
    assert "Choose one" in cli(*train, "freeze_bn=true", "--set", "recalibrate_bn=1", status=2).stderr


def test_bad_overrides_and_names():
    for arguments, words in [
        (["--set", "mixpu=1"], "Did you mean 'mixup'"),
        (["--set", "lr"], "key=value"),
        (["-c", "nope"], "gentle"),
    ]:
        assert words in cli("save", *arguments, status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(presets.shipped()))
def test_shipped_presets_run_and_say_whether_they_were_measured(project, name):
    assert "measured" in presets.shipped()[name].read_text().lower()
    for command, config in COMMANDS.items():
        if command == "build" and name in ("audio", "video"):  # it is for images
            continue
        presets.build(command, [name], **{key: value for key, value in REQUIRED.items() if key in config.model_fields})
    if name in ("relation", "probe", "audio", "video"):  # test_methods.py, test_probe.py and tests/clips run these
        return
    quick = ["-c", name, "--epochs", "1", "-b", "8"]
    make_teacher("backbone", ["red", "cyan"])
    assert cli("train", *quick, "--model", "backbone", "--data", "data", "--img-size", "32").json["steps"] > 3
    assert cli("save", *quick, "--teacher", "teacher", "--data", "data", "--cache", "new").json["records"] == 37
    assert (
        cli(
            "distill",
            *quick,
            "--student",
            "resnet10t",
            "--set",
            "pretrained=false",
            *STUDENT,
            "--cache",
            "new",
            "--val",
            "val",
        ).json["top1"]
        >= 0
    )
