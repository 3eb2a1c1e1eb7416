"""save, check, distill, train and eval from end to end."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from support import (
    CLASSES,
    STUDENT,
    assert_same_cache,
    cli,
    kinds,
    log_lines,
    make_images,
    make_teacher,
    plain_timm,
    views,
)

import logitcache

SAVE = ["save", "--teacher", "teacher", "--data", "data", "--topk", "2"]


def test_plain_timm_gives_the_stored_probabilities(project):
    cache = logitcache.Cache()
    assert (len(cache.keys), cache.classes, cache.epochs, cache.topk) == (37, CLASSES, 5, 2)
    for epoch in (0, 4):
        records = cache.records(epoch)
        assert (records.seeds.dtype, records.indices.dtype, records.probs.dtype) == (np.int32, np.int16, np.float16)
        dense = plain_timm("teacher", views(cache, epoch)[0]).numpy()
        np.testing.assert_allclose(np.take_along_axis(dense, records.indices, 1), records.probs, rtol=1e-3, atol=1e-6)
        np.testing.assert_allclose(np.exp(records.log_tail), dense.min(1), rtol=1e-2)


def test_check_passes_and_another_teacher_fails(project):
    result = cli("check", "--all", "-b", "7").json
    assert result["ok"] and result["views"] == 185 and 0 < result["error"] < 3e-4 and result["diff_rate"] == 0
    make_teacher("other", CLASSES, trained=True, seed=1)
    assert "weights" in kinds("--teacher", "other")["different_teacher"]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 1},
        {"batch_size": 7, "workers": 2, "start_method": "fork"},
        {"batch_size": 36, "workers": 1, "start_method": "spawn", "decoded_mb": 0},
        {"batch_size": 5, "workers": 2, "start_method": "spawn"},
        {"batch_size": 100, "decoded_mb": 0},
    ],
)
def test_views_do_not_depend_on_how_they_are_loaded(template, options):
    for got, expected in zip(views(template / "cache", 3, **options), views(template / "cache", 3)):
        torch.testing.assert_close(got, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("options", [["-b", "1"], ["-b", "5", "-j", "2"], ["--set", "views_per_decode=4", "-b", "9"]])
def test_cache_does_not_depend_on_how_it_was_saved(project, options):
    assert cli(*SAVE, "--cache", "steps", "--epochs", "0").json["records"] == 0
    cli("save", "--cache", "steps", "--epochs", "2", *options)
    early = {path: path.stat().st_mtime_ns for path in Path("steps/shards").iterdir()}
    result = cli("save", "--cache", "steps", "--epochs", "5", *options).json
    assert (result["samples"], result["records"], result["new_records"], result["skipped"]) == (37, 185, 111, [])
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in early.items())
    assert_same_cache("cache", "steps")


@pytest.mark.parametrize(
    ("change", "both"),
    [
        (["--seed", "3"], "has 0, you gave 3"),
        (["--topk", "3"], "has 2, you gave 3"),
        (["--img-size", "48"], "has (32, 32), you gave (48, 48)"),
        (["--set", "hflip=0"], "has 0.5, you gave 0.0"),
        (["--classes", "teacher"], "has data, you gave teacher"),
        (["--val-fraction", "0.2"], "has 0.0, you gave 0.2"),
    ],
)
def test_a_changed_identity_is_refused_with_both_values(project, change, both):
    assert both in cli("save", "--epochs", "6", *change, status=3).stderr
    assert logitcache.Cache().epochs == 5


def test_other_images_are_refused(project):
    assert "37 of the cache's 37" in cli("save", "--data", "val", status=3).stderr


def test_distilled_student_loads_in_plain_timm_and_scores_the_same(project):
    Path("teacher").rename("hidden")  # distill must not need it
    result = cli(
        "distill",
        "--student",
        "resnet10t",
        *STUDENT,
        "--epochs",
        "12",
        "--set",
        "lr=0.02",
        "--val",
        "val",
        "--output",
        "run",
    ).json
    model = timm.create_model("local-dir:run/model", pretrained=True).eval()
    assert model.pretrained_cfg["label_names"] == CLASSES
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(Path("val").glob("*/*"))
    labels = torch.tensor([CLASSES.index(path.parent.name) for path in paths])
    with torch.no_grad():
        logits = model(torch.stack([transform(Image.open(path)) for path in paths]))
    assert result["top1"] == pytest.approx(100 * (logits.argmax(1) == labels).double().mean().item())
    assert result["top1"] > 90
    assert result["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), abs=1e-4)
    assert result["parameters"] == sum(p.numel() for p in model.parameters()) and result["macs"] > 1e5
    assert cli("eval", "--model", "run/model", "--data", "val").json["loss"] == pytest.approx(result["loss"], abs=1e-4)
    figures = {"loss", "lr", "grad_norm", "student_acc", "teacher_acc", "data_wait", "images_per_s", "memory_mb"}
    assert all(line[name] > 0 for line in log_lines("run")[-1:] for name in figures)
    assert len(log_lines("run", "validation")) == 12 and 2 <= len(list(Path("run/checkpoints").iterdir())) <= 5
    again = cli("distill", "-c", "run/config.yaml")  # the resolved settings are a preset for the same run
    assert "is complete" in again.stderr and again.json["loss"] == result["loss"]


def test_recipe_and_held_out_share_pass_from_train_to_save_to_distill(project):
    make_images("data", 30, seed=5)
    trained = cli(
        "train",
        "--model",
        "resnet10t",
        "--data",
        "data",
        *STUDENT,
        "--epochs",
        "4",
        "--val-fraction",
        "0.3",
        "-c",
        "gentle",
        "--output",
        "tuned",
    )
    assert "-c gentle" not in trained.stderr
    saved = cli("save", "--teacher", "tuned/model", "--data", "data", "--cache", "new", "--epochs", "1")
    held = cli("eval", "--model", "tuned", "--data", "data", "--val-fraction", "0.3", "--predictions", "held.csv").json
    assert held["loss"] == pytest.approx(trained.json["loss"], abs=1e-4)
    assert saved.json["samples"] + held["images"] == 67 and 10 < held["images"] < 30
    held_keys = {line.split(",")[0] for line in Path("held.csv").read_text().splitlines()[1:]}
    assert len(held_keys) == held["images"] and not held_keys & set(logitcache.Cache("new").keys)
    assert "has 0.0, you gave 0.5" in cli("save", "--cache", "new", "--set", "hflip=0.5", status=3).stderr
    student = cli("distill", "--student", "resnet10t", "--cache", "new", *STUDENT, "--output", "run")
    scored = cli("eval", "--model", "run", "--data", "data", "--val-fraction", "0.3").json
    assert student.json["loss"] == pytest.approx(scored["loss"], abs=1e-4) and "new file" not in student.stderr


def test_split_folders_and_unlabelled_images(project):
    Path("split").mkdir()
    Path("data").rename("split/train")
    Path("val").rename("split/validation")
    make_images("extra", 6, seed=7, classes=["holiday"])
    cli("save", "--teacher", "teacher", "--data", "split", "--unlabelled", "extra", "--cache", "new", "--epochs", "1")
    cache = logitcache.Cache("new")
    (batch,) = cache.loader(0)
    expected = [CLASSES.index(key.split("/")[1]) if key.startswith("train/") else -1 for key in cache.keys]
    assert len(expected) == 43 and batch.labels.tolist() == [expected[n] for n in batch.samples]
    assert batch.partner_labels.tolist() == [expected[n] for n in batch.partners]
    assert (
        cli("distill", "--student", "resnet10t", "--cache", "new", *STUDENT, "--set", "label_weight=1").json["top1"]
        >= 0
    )


def test_only_unlabelled_images_take_the_teachers_classes(project):
    cli("save", "--teacher", "teacher", "--unlabelled", "data/red", "--cache", "new", "--epochs", "1")
    assert logitcache.Cache("new").classes == CLASSES
    assert cli("distill", "--student", "resnet10t", "--cache", "new", *STUDENT).json["top1"] is None


def test_one_image_is_unmixed_and_fills_a_batch(project):
    make_images("lone", 1)
    cli("save", "--teacher", "teacher", "--unlabelled", "lone", "--cache", "new", "--epochs", "2")
    (batch,) = logitcache.Cache("new").loader(1)
    assert batch.mix_ratio.tolist() == [1]
    assert cli("distill", "--student", "resnet10t", "--cache", "new", *STUDENT, "--epochs", "2").json["steps"] == 2


def test_non_square_and_one_channel_models(project):
    make_teacher("grey", CLASSES, mean=(0.5,))
    save = ["save", "--teacher", "grey", "--data", "data", "--cache", "new", "--set", "trust_teacher=true"]
    cli(*save, "--epochs", "1", "--img-size", "32x64")
    images, targets = views("new", 0)
    assert images.shape == (37, 3, 32, 64)
    grey = np.stack([Image.fromarray(image.permute(1, 2, 0).numpy()).convert("L") for image in images])
    torch.testing.assert_close(targets, plain_timm("grey", torch.tensor(grey)[:, None]), atol=2e-3, rtol=0)
    student = [
        "distill",
        "--student",
        "resnet10t",
        "--cache",
        "new",
        *STUDENT,
        "--set",
        "model_kwargs.in_chans=1",
        "--epochs",
        "1",
    ]
    assert "Use 32x64" in cli(*student, status=2).stderr
    cli(*student, "--img-size", "24x48", "--output", "run", "--val", "val")
    assert timm.create_model("local-dir:run/model", pretrained=True).pretrained_cfg["input_size"] == (1, 24, 48)


def test_python_stages_take_any_module(project):
    module = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Dropout(0.5))
    teacher = logitcache.Teacher(module, size=16, mean=[0.5] * 3, std=[0.1] * 3, classes=["red", "green", "blue"])
    saved = logitcache.save(logitcache.SaveConfig(teacher=teacher, data="data", cache="new", epochs=2, aa=None))
    assert saved.teacher_top1 > 80 and saved.retained_mass == pytest.approx(1)
    assert logitcache.check(logitcache.CheckConfig(cache="new", teacher=teacher)).ok
    with pytest.raises(logitcache.ConfigError, match="--teacher"):
        logitcache.check(logitcache.CheckConfig(cache="new"))
    student = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 3))
    config = logitcache.DistillConfig(student=student, cache="new", val="val", epochs=10, lr=0.1)
    assert logitcache.distill(config).top1 > 90


def test_help_and_import_load_no_heavy_library():
    code = (
        "import sys, logitcache.cli as c; c.main(['save', '--help'], standalone_mode=False); print(sorted(sys.modules))"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--teacher" in loaded and not any(f"'{name}'" in loaded for name in ("torch", "numpy", "pydantic"))


@pytest.mark.slow
def test_the_module_is_the_program(project):
    done = subprocess.run([sys.executable, "-m", "logitcache", "check", "--no-teacher", "--json"], capture_output=True)
    assert done.returncode == 0 and json.loads(done.stdout)["ok"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["check", "--cache", "nowhere"], "no cache at nowhere"),
        (["save", "--cache", "new", "--teacher", "teacher"], "--data"),
        (["save", "--cache", "new", "--data", "data"], "--teacher"),
        (["save", "--cache", "new", "--teacher", "teacher", "--data", "nowhere"], "no data at"),
        (["save", "--cache", "new", "--teacher", "teacher", "--data", "teacher"], "1 .json"),
        (["save", "--cache", "new", "--teacher", "resnet5O", "--data", "data"], "Did you mean 'resnet5"),
        (["save", "--cache", "teacher/config.json"], "is a file"),
        (["save", "--part", "2/2"], "0 to N-1"),
        (["save", "--device", "tpu"], "Unknown device"),
        (["save", "--device", "cuda:99"], "no device"),
        (["distill"], "--student"),
        (["distill", "--student", "resnet10t", "--set", "opt=adamx", *STUDENT], "adamx"),
        (["distill", "--student", "resnet10t", "--set", "model_kwargs.depth=3"], "depth"),
        (["distill", "--student", "resnet10t", *STUDENT, "-b", "1"], "BatchNorm"),
        (["distill", "--student", "resnet10t", "--temperature", "0"], "temperature"),
        (["distill", "--student", "resnet10t", "--set", "objective=mse"], "dkd"),
        (["train", "--model", "resnet10t", "--data", "data/red"], "two classes"),
        (["train", "--model", "resnet10t", "--data", "data", "--val-fraction", "1e-9"], "holds out 0"),
        (["eval", "--model", "teacher", "--data", "data/red"], "no labels"),
    ],
)
def test_usage_errors_name_the_cause(project, arguments, words):
    assert words in cli(*arguments, status=2).stderr
    assert not Path("new").exists()
