"""plan, inspect, export, trackers and transformers' models."""

import csv
import html
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import CLASSES, STUDENT, TINY, cli, kinds, log_lines, make_teacher, plain_timm, views

import logitcache

DISTILL = ["distill", "--student", "resnet10t", *STUDENT, "--val", "val", "--output", "run"]


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_plan_predicts_what_its_command_gives(project):
    make_teacher("wide", 300, sharpness=12)
    options = ["--teacher", "wide", "--unlabelled", "data", "--epochs", "6", "--set", "cache=new", "--set", "hflip=0"]
    plan = cli("plan", *options, "--student", "resnet10t", "--set", f"model_kwargs={json.dumps(TINY)}").json
    assert not Path("new").exists() and plan["speedup"] > 1 and plan["break_even_epochs"] >= 6
    for key, sign in (("retained_mass", 1), ("bytes", 1), ("kl", -1)):
        assert (sign * np.diff([choice[key] for choice in plan["choices"]]) >= 0).all()
    chosen = next(choice for choice in plan["choices"] if choice["kl"] <= 0.05)
    assert 1 < plan["topk"] == chosen["topk"] < 100
    saved = cli(*shlex.split(plan["command"])[1:]).json
    assert saved["records"] == 222 and saved["retained_mass"] == pytest.approx(chosen["retained_mass"], abs=0.02)
    assert cli("inspect", "--cache", "new").json["recipe"]["hflip"] == 0
    for _ in range(2):
        cli("save", *options, "--cache", "auto", "--topk", "auto")
    assert logitcache.Cache("auto").topk == logitcache.Cache("new").topk == plan["topk"]


def test_inspect_tells_what_is_there_without_the_images(project):
    shutil.rmtree("data")
    min(Path("cache/shards").iterdir()).unlink()
    result = cli("inspect").json
    assert (result["samples"], result["epochs"], result["incomplete_epochs"], result["records"]) == (37, 4, [0], 148)


def test_mislabelled_images_rank_first(project):
    cli(
        "save",
        "--teacher",
        "teacher",
        "--data",
        "data",
        "--cache",
        "new",
        "--epochs",
        "16",
        "--topk",
        "2",
        "-c",
        "gentle",
    )
    shutil.rmtree("teacher")
    moved = [path.rename(Path("data/blue", path.name)) for path in sorted(Path("data/red").iterdir())[:3]]
    cli("inspect", "--cache", "new", "--suspects", "suspects.csv")
    first = rows("suspects.csv")[:3]
    assert {row["path"] for row in first} == {f"blue/{path.name}" for path in moved}
    assert {(row["label"], row["suggestion"]) for row in first} == {("blue", "red")}


@pytest.fixture
def page(project):
    """With names that are markup, and a formula."""
    name = "=1+1<img src=x onerror=\"document.title='owned'\">"
    Path("data/red").rename(Path("data", name))
    Path("map.json").write_text(json.dumps({name: "red"}))
    cli("save", "--teacher", "teacher", "--data", "data", "--cache", "new", "--epochs", "2", "--class-map", "map.json")
    cli("distill", "--student", "resnet10t", *STUDENT, "--cache", "new", "--output", "run")
    assert cli("inspect", "--cache", "new", "--html", "page.html", "--run", "run").json["written"] == [
        "page.html",
        "page.suspects.csv",
    ]
    return name


def test_names_stay_text(page):
    text = Path("page.html").read_text()
    assert html.escape(page) in text and "<img src=x" not in text and "http" not in text.replace("http-equiv", "")
    assert {row["label"] for row in rows("page.suspects.csv")} == {"blue", "green", f"'{page}"}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(page):
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
        "--no-first-run",
    ]
    command = [
        "chromium",
        "--headless",
        "--disable-gpu",
        *quiet,
        "--user-data-dir=profile",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    command += ["--dump-dom", "--screenshot=page.png", "--window-size=1200,900", Path("page.html").absolute().as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert "<title>logitcache: new</title>" in dom and dom.count('<img src="data:') == 64 and dom.count("<svg") == 4
    pixels = np.asarray(Image.open("page.png").convert("RGB"), int)
    assert (np.ptp(pixels, axis=2) > 40).mean() > 0.1  # the pictures are drawn


def test_an_exported_student_runs_in_onnx_runtime_and_scores_the_same(project):
    onnxruntime = pytest.importorskip("onnxruntime")
    result = cli(*DISTILL).json
    assert cli("export", "--model", "run", "--output", "student.onnx").json["error"] < 1e-4
    session, images = onnxruntime.InferenceSession("student.onnx"), views("cache", 0)[0][:7]
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["classes"], metadata["size"], metadata["crop_pct"]) == (CLASSES, [32, 32], 1.0)
    logits = torch.tensor(session.run(None, {"images": images.contiguous().numpy()})[0])
    torch.testing.assert_close(logits.softmax(1), plain_timm("run/model", images), atol=1e-5, rtol=0)
    scored = cli("eval", "--model", "student.onnx", "--data", "val", "--predictions", "p.csv").json
    assert scored["loss"] == pytest.approx(result["loss"], abs=1e-4)
    assert np.mean([row["label"] == row["prediction"] for row in rows("p.csv")]) * 100 == pytest.approx(result["top1"])
    card = Path("run/model/README.md").read_text()
    assert f"top-1 {result['top1']:.2f}" in card and "37 images" in card and "teacher" in card and "mixup=0.4" in card
    cli("export", "--model", "teacher", "--output", "teacher.onnx")
    cli("save", "--teacher", "teacher.onnx", "--data", "val", "--cache", "new", "--epochs", "1")
    assert "weights" in kinds("--cache", "new", "--teacher", "student.onnx")["different_teacher"]
    assert "not be trained" in cli("distill", "--student", "student.onnx", status=2).stderr


def test_export_folds_branches_and_refuses_a_wrong_graph(empty, monkeypatch):
    onnx = pytest.importorskip("onnx")
    from timm.models.byobnet import RepVggBlock

    torch.manual_seed(0)
    network = torch.nn.Sequential(RepVggBlock(3, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    config = logitcache.ExportConfig(model=logitcache.Teacher(network, 16), output="folded.onnx")
    logitcache.export(config)
    assert [node.op_type for node in onnx.load("folded.onnx").graph.node].count("Conv") == 1
    Path("folded.onnx").unlink()
    monkeypatch.setattr("logitcache.exporting.portable.reparameterize_model", lambda module: module[1:])
    with pytest.raises(logitcache.LogitcacheError, match="differ"):
        logitcache.export(config)
    assert not Path("folded.onnx").exists()


def test_a_transformers_teacher_with_its_own_preprocessing_and_names(project):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    shape = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "initializer_range": 0.2,
    }
    config = transformers.ViTConfig(image_size=48, id2label=dict(enumerate(["red", "cyan", "blue", "green"])), **shape)
    network = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(
        size={"height": 48, "width": 48}, image_mean=[0.2] * 3, image_std=[0.7] * 3
    )
    for folder, model in (("vit", network), ("headless", network.vit)):
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
    cli("save", "--teacher", "vit", "--data", "data", "--cache", "new", "--epochs", "1", "--topk", "2")
    images, targets = views("new", 0)
    with torch.no_grad():
        expected = network(**processor(list(images), return_tensors="pt")).logits[:, [2, 3, 0]].softmax(1)
    torch.testing.assert_close(targets, expected, atol=1e-3, rtol=0)
    assert cli("check", "--cache", "new").json["ok"] and Path("new/head.bin").exists()
    assert "-c embeddings" in cli("save", "--teacher", "headless", "--data", "data", "--cache", "x", status=2).stderr


@pytest.mark.slow
def test_trackers_get_the_logs_figures(project, monkeypatch):
    pytest.importorskip("wandb")
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    cli(*DISTILL, "--set", "trackers=[tensorboard, wandb]")
    scalars = events.EventAccumulator("run/tensorboard").Reload().Scalars("train/loss")
    assert [event.value for event in scalars] == pytest.approx([line["loss"] for line in log_lines("run")])
    assert b"validation/top1" in next(Path("run/wandb").glob("offline-*/*.wandb")).read_bytes()


def test_a_missing_extra_is_named(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "pip install '.[tensorboard]'" in cli(*DISTILL, "--set", "trackers=tensorboard", status=2).stderr


def test_a_terminal_gets_a_bar_and_a_log_gets_lines(capsys, monkeypatch):
    from logitcache import console

    monkeypatch.setattr(console, "LOG_SECONDS", 0)
    monkeypatch.setattr(console, "BAR_SECONDS", 0)
    for terminal in (False, True):
        monkeypatch.setattr("sys.stderr.isatty", lambda terminal=terminal: terminal)
        monkeypatch.setenv("TERM", "xterm")
        with console.Progress("saving", 10) as progress:
            progress.advance(4)
        said = capsys.readouterr().err
        assert "4/10" in said and "ETA" in said and ("\x1b" in said) is terminal


@pytest.mark.parametrize("data", [[], ["--data", "data"]])
def test_the_demo_compares_twins_at_equal_steps(project, monkeypatch, data):
    monkeypatch.setattr("logitcache.stages.demo.cases.FASHION_EPOCHS", (2, 1, 2))
    monkeypatch.setattr("logitcache.stages.demo.cases.OWN_VIEWS", (50, 50, 50))
    monkeypatch.setattr("logitcache.stages.demo.fashion.PARTS", {"labelled": 100, "unlabelled": 100, "test": 50})
    teacher, distilled, twin = cli("demo", "--set", "backbone=teacher", *data).json["models"]
    assert (distilled["steps"], distilled["parameters"]) == (twin["steps"], twin["parameters"])
    assert "labelled images" in teacher["saw"] and ("100 unlabelled" in distilled["saw"]) == (not data)
