"""The manual's commands and snippets run, and its reference pages are complete."""

import dataclasses
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from shipping_support import QUICK
from support import STUDENT, cli, log_lines, make_images
from tag_support import make_tagged

import logitcache
from logitcache import plugins
from logitcache.training import methods

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def stand_in(word):
    if word.startswith("hf-hub:") and "siglip" in word:
        from text_image import make_text_image

        if not Path("towers").exists():
            make_text_image("towers")
        return "towers"
    word = re.sub(r"resnet18$", "resnet10t", word)
    return "tiny" if word.endswith("_in1k") else word


def quickly(command, arguments):
    if command in ("train", "save", "distill"):
        sized = [] if arguments.count("--img-size") > 1 else ["--img-size", "32"]
        fresh = [] if command == "save" or "probe" in arguments else ["--no-pretrained"]
        return ["--epochs", "2", *sized, *fresh]
    if command == "build":
        return [
            "--teacher",
            stand_in("hf-hub:siglip"),
            "--set",
            "students=[tiny]",
            "--set",
            "max_loss=100",
            "--budget-ms",
            "500",
            "--minutes",
            "0.1",
        ]
    if "--int8" in arguments:  # such students are little better than chance
        return ["--set", "max_loss=100", "--set", "allow_unjudged=true"]
    return QUICK if command == "compare" else []


def halves(page, heading):
    """A page's text before a heading and after it, for examples that each start in an empty folder."""
    before, after = PAGES[page].split(f"\n{heading}\n")
    return before, after


def follow(text, languages="sh|python|yaml"):
    """With a tiny model in place of each one that would be downloaded, and few epochs."""
    scope = {}
    for language, block in re.findall(rf"```({languages})\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, scope)
            continue
        if language == "yaml":
            Path("classes.yaml").write_text(block)
            continue
        for program, command, *rest in filter(None, (shlex.split(line, comments=True) for line in block.splitlines())):
            if program == "logitcache":
                rest = list(map(stand_in, rest))
                cli(command, *rest, *quickly(command, rest))
    return scope


@pytest.fixture
def photos(project):
    Path("data").rename("photos")
    Path("teacher").rename("tiny")
    Path("cache").rename("old")


@pytest.mark.slow
def test_tutorial_then_python_page(photos):
    pytest.importorskip("onnxruntime")
    make_images("labelled", 37, seed=2, classes=["dress", "outwear", "shirt"])
    assert follow(PAGES["tutorial.md"])["model"].num_classes == 3
    assert Path("report.html").exists() and Path("report.to-label.csv").exists()
    assert len(Path("predictions.csv").read_text().splitlines()) == 1 + 37
    assert Path("students.html").exists() and Path("phone.onnx").exists()
    assert follow(PAGES["python.md"])["targets"].shape == (16, 3)


@pytest.mark.slow
def test_methods_page(photos):
    Path("val").rename("labelled")
    follow(halves("methods.md", "### Growing branches")[0])
    assert Path("widths/models.svg").exists() and Path("both/width-0.5").exists() and Path("folded/model").exists()


@pytest.mark.slow
def test_methods_page_on_growing_and_pruning(photos):
    Path("val").rename("labelled")
    cli("save", "--teacher", "tiny", "--data", "photos", "--epochs", "2")
    network = follow(halves("methods.md", "### Growing branches")[1])["network"]
    assert network.conv_head.out_channels < 1280 and Path("grown/model").exists()


@pytest.mark.slow
def test_clips_page_on_sound(photos):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("clip_support").make_sounds("sounds", 6)
    follow(halves("clips.md", "## Video")[0])
    assert logitcache.Cache().modality == "audio" and Path("student.onnx").exists()


@pytest.mark.slow
def test_clips_page_on_video(photos):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("clip_support").make_videos("videos", 6)
    follow(halves("clips.md", "## Video")[1])
    assert logitcache.Cache().modality == "video" and Path("eyes.onnx").exists()


@pytest.mark.slow
def test_shipping_page(project):
    """Its Python runs in tests/exporting, where the runtimes are."""
    pytest.importorskip("onnxruntime")
    pytest.importorskip("torchao")
    Path("val").rename("labelled")
    follow(PAGES["shipping.md"], "sh")
    assert "mobilenetv3_small_050" in Path("models.html").read_text() and Path("student-qat.onnx").exists()


@pytest.mark.slow
def test_tags_page(photos):
    make_tagged("tagged", 48)
    follow(PAGES["tags.md"])
    assert logitcache.Cache().task == "multilabel"
    assert '"thresholds": {' in Path("student/model/logitcache.json").read_text()


@pytest.mark.slow
def test_readme(photos):
    for path in list(Path("photos").glob("*/*")):
        path.rename(f"photos/{path.parent.name}-{path.name}")
    follow(PAGES["README.md"])
    assert logitcache.Cache().classes == ["dress", "hat", "shirt"] and Path("student/model/config.json").exists()
    assert Path("clothes.onnx").exists()


def test_record_page(empty):
    from datasets_to_record import HomeMade, Pictures

    (block,) = re.findall(r"```python\n(.*?)```", PAGES["record.md"], re.DOTALL)
    scope = {"dataset": Pictures(HomeMade(), 40), "big": torch.nn.Conv2d(3, 5, 1), "small": torch.nn.Conv2d(3, 5, 1)}
    exec(block, scope)
    assert scope["targets"]["masks"].shape == (8, 5, 24, 24) and scope["replay"].epochs == 2


def test_commands_page(photos):
    follow(PAGES["commands.md"])
    assert Path("runs/distill-resnet10t/model/config.json").exists()


def test_the_worked_examples_of_methods_are_one_file_each(project, monkeypatch):
    Path("own").mkdir()
    for code, name in re.findall(
        r"```python\n(# logitcache/training/methods/(\w+\.py).*?)```", PAGES["architecture.md"], re.DOTALL
    ):
        Path("own", name).write_text(code)
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(Path("own").absolute())])
    plugins.discover.cache_clear()
    try:
        for line in re.findall(r"^logitcache (distill .*)", PAGES["architecture.md"], re.MULTILINE):
            result = cli(*shlex.split(line), *STUDENT, "--epochs", "2", "--val", "val").json
            assert cli("eval", "--model", result["model"], "--data", "val").json["loss"] == pytest.approx(
                result["loss"], abs=1e-4
            )
    finally:
        plugins.discover.cache_clear()
    assert list(log_lines("huber")[0]["losses"]) == ["huber"] and log_lines("sparse")[1]["losses"]["sparse"] > 0
    assert "fc.0.weight" in torch.load(max(Path("factored/checkpoints").iterdir()))["model"]


def test_the_settings_page_is_current():
    assert runpy.run_path(str(ROOT / "docs/make_config.py"))["text"]() == PAGES["config.md"]


def test_every_export_and_result_field_is_documented():
    for name in logitcache.__all__:
        assert f"`{name}`" in PAGES["python.md"] or f"logitcache.{name}(" in PAGES["python.md"]
        if name.endswith("Result"):
            fields = ", ".join(f"`{field.name}`" for field in dataclasses.fields(getattr(logitcache, name)))
            assert f"`{name}`: {fields} |" in PAGES["python.md"]


def test_links_lead_somewhere():
    for name, text in (PAGES | {"CHANGELOG.md": (ROOT / "CHANGELOG.md").read_text()}).items():
        for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", text)):
            path = (ROOT if name in ("README.md", "CHANGELOG.md") else ROOT / "docs") / (target or name)
            assert path.exists(), f"{name}: {target}"
            if anchor:
                headings = re.sub(r"[^\w#\n -]", "", path.read_text().lower()).replace(" ", "-")
                assert f"#-{anchor}\n" in headings, f"{name}: {anchor}"
