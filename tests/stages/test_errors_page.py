"""`eval --html`, and `eval` against a cache's teacher."""

import csv
import html
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import CLASSES, cli, distill, make_images, make_teacher, on_ranks
from tag_support import make_tagged, tag_teacher
from torch import nn

import logitcache
from logitcache.report.markup import tag
from logitcache.report.mistakes import coverage, intervals
from logitcache.stages.evaluate import evaluate_with

PAGE = Path("page.html")


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def evaluate(model, data, **settings):
    return logitcache.evaluate(logitcache.EvalConfig(model=model, data=data, html=PAGE, workers=0, **settings))


def texts(markup, name):
    found = re.findall(rf"<{name}\b[^>]*>(.*?)</{name}>", markup, re.DOTALL)
    return [html.unescape(" ".join(re.sub("<[^>]+>", " ", each).split())) for each in found]


def captions():
    return texts(PAGE.read_text(), "figcaption")


def matrices():
    """Each as {(row, column): count}."""
    for table in re.findall(r'class="matrix".*?</table>', PAGE.read_text()):
        header, *lines = re.findall("<tr>.*?</tr>", table)
        columns = texts(header, "th")[1:]
        yield {
            (texts(line, "th")[0], column): int(count)
            for line in lines
            for column, count in zip(columns, texts(line, "td"), strict=True)
            if count
        }


def flatten(folder, pile):
    Path(pile).mkdir(exist_ok=True)
    for path in Path(folder).glob("*/*"):
        shutil.copy(path, pile)


@pytest.fixture
def mislabelled(project):
    """Three red images lie among the blue ones."""
    return {path.rename(Path("data/blue", path.name)).name for path in sorted(Path("data/red").iterdir())[:3]}


@pytest.mark.parametrize(
    ("hits", "trials", "expected"), [(81, 263, (25.53, 36.62)), (0, 20, (0, 16.11)), (29, 29, (88.3, 100))]
)
def test_wilson_intervals(hits, trials, expected):
    assert intervals.wilson(hits, trials) == pytest.approx(expected, abs=0.01)


def test_coverage_never_parts_answers_of_equal_confidence():
    confidence, is_right = np.array([0.5, 1, 1, 0.7, 1]), np.array([False, True, False, True, True])
    assert coverage.cuts(confidence, is_right, np.array([0.2, 0.4, 0.8, 1])) == [(1, 3, 2), (0.7, 4, 3), (0.5, 5, 3)]


def test_the_result_and_the_page_tell_the_same_mistakes(mislabelled):
    result = cli("eval", "--model", "teacher", "--data", "data", "--html", PAGE).json
    assert result["confusions"] == [{"label": "blue", "prediction": "red", "images": 3}] and result["agreement"] is None
    assert result["precision"] == {"blue": 100, "green": 100, "red": 75}
    assert list(matrices()) == [{("blue", "blue"): 13, ("blue", "red"): 3, ("green", "green"): 12, ("red", "red"): 9}]
    shown = [re.fullmatch(r"(\d+)% red label: blue (\S+)", caption).groups() for caption in captions()]
    assert {name for _, name in shown} == mislabelled and shown == sorted(shown, key=lambda each: -int(each[0]))
    lines = texts(PAGE.read_text(), "tr")
    assert "red 100.0% (70.1\N{EN DASH}100.0) 9/9 75.0% (46.8\N{EN DASH}91.1) 9/12" in lines


def test_the_page_holds_no_paths_and_no_markup_from_names(mislabelled):
    name = "<img src=x onerror=\"document.title='owned'\">"
    make_teacher("<i>", [name, "green", "red"])
    Path("data/blue").rename(Path("data", name))
    config = logitcache.EvalConfig(model=Path("<i>").absolute(), data=Path("data").absolute(), html=PAGE)
    evaluate_with(config, leading=[tag("p", "On top")])
    text = PAGE.read_text()
    assert html.escape(name) in text and "<img src=x" not in text and "<i>" not in text
    assert Path.cwd().parent.name not in text and "http" not in text.replace("http-equiv", "")
    assert texts(text, "h1") == ["<i> on data"] and texts(text, "p")[0] == "On top"


def test_an_edited_page_is_kept(project):
    for _ in range(2):
        evaluate("teacher", "val")
    assert "There are none" in PAGE.read_text()
    PAGE.write_text("mine")
    with pytest.raises(logitcache.ConfigError, match="not as logitcache wrote it"):
        evaluate("no such model", "val")
    assert PAGE.read_text() == "mine"


class ReadsItsAnswer(nn.Module):
    """The class is in the red and green values."""

    def __init__(self, classes):
        super().__init__()
        self.classes = classes

    def forward(self, pixels):
        red, green, _ = pixels.mean((2, 3)).T
        return -(torch.arange(self.classes) - (100 * red + green)[:, None]).abs()


@pytest.mark.parametrize(("classes", "tables"), [(81, 2), (1000, 1)])
def test_many_classes(empty, classes, tables):
    names = [f"a class with quite a long name that ends in the number {n}" for n in range(classes)]
    answers = [(n, n ^ 1 if n % 3 == 0 else n) for n in range(classes)] + [(70, 5)] * 30
    for number, (label, answer) in enumerate(answers):
        Path("data", names[label]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (*divmod(answer, 100), number % 256)).save(f"data/{names[label]}/{number}.png")
    model = logitcache.Teacher(ReadsItsAnswer(classes), 8, (0, 0, 0), (1 / 255,) * 3, names)
    assert len(evaluate(model, "data").confusions) == 10
    first, *whole = matrices()
    assert 1 + len(whole) == tables and first[names[70], names[5]] == 30 and len({row for row, _ in first}) <= 24
    assert all(each == Counter((names[a], names[b]) for a, b in answers) for each in whole)
    assert len(captions()) == 24 and sum(f"label: {names[70]} " in each for each in captions()) <= 4
    assert set(names) <= set(texts(PAGE.read_text(), "td")) and PAGE.stat().st_size < 10**6


def test_neighbours(mislabelled):
    assert evaluate("teacher", "data", reference="val", neighbours=3).confusions[0].images == 3
    assert {caption.split()[-1] for caption in captions()} == mislabelled and "votes" in PAGE.read_text()


def test_tags_are_missed_or_wrongly_given(empty):
    make_tagged("data", 16)
    labels = Path("data/labels.csv")
    labels.write_text(
        labels.read_text().replace("0-1.png,blue", "0-1.png,blue|red").replace("0-2.png,green", "0-2.png,[]")
    )
    result = evaluate(tag_teacher(), "data")
    assert result.confusions == [] and result.precision == {"blue": 100, "green": 87.5, "red": 100, "white": 100}
    shown = {caption.split(" ", 1)[1] for caption in captions()}
    assert shown == {"not red label: blue, red 0-1.png", "green label: no tags 0-2.png"} and not list(matrices())


@pytest.mark.parametrize(
    ("maker", "model", "element"), [("make_sounds", "hearing", "<audio"), ("make_videos", "seeing", "<img")]
)
def test_clips(empty, maker, model, element):
    clips = pytest.importorskip("clip_support")
    getattr(clips, maker)("data", 6)
    moved = (path := min(Path("data/red").iterdir())).rename(Path("data/blue", path.name))
    evaluate(getattr(clips, model)(), "data", clip_seconds=0.5, modality="audio" if model == "hearing" else "video")
    assert [caption.split()[-1] for caption in captions()] == [moved.name] and element in PAGE.read_text()


@pytest.fixture
def pile(project):
    """Unlabelled images with a plain cache, and a model that has two of the teacher's classes swapped."""
    flatten("data", "pile")
    cli("save", "--teacher", "teacher", "--unlabelled", "pile", "--cache", "plain", "--set", "augment=plain")
    shutil.copytree("teacher", "swapped")
    config = Path("swapped/config.json")
    config.write_text(
        re.sub('"(blue|red)"', lambda name: '"red"' if name[1] == "blue" else '"blue"', config.read_text())
    )


def test_a_plain_cache_needs_neither_its_teacher_nor_its_folder_of_images(pile):
    shutil.rmtree("teacher")
    Path("pile").rename("moved")
    options = ["--model", "swapped", "--data", "moved", "--cache", "plain", "--html", PAGE, "--predictions", "all.csv"]
    result = cli("eval", *options).json
    assert result["agreement"] == pytest.approx(100 * 12 / 37) and result["images"] == 37
    assert [result[key] for key in ("top1", "top5", "balanced", "loss", "recall")] == [None] * 5
    assert result["precision"]["blue"] == 0  # against the teacher
    assert result["confusions"][0] == {"label": "blue", "prediction": "red", "images": 13}
    assert "teacher: " in captions()[0] and "mistake" not in PAGE.read_text()
    assert list(rows("all.csv")[0]) == ["path", "teacher", "prediction", "confidence"]


@pytest.mark.parametrize("cache", ["plain", "cache"])
def test_the_teacher_answers_what_the_cache_cannot(pile, cache):
    flatten("val", "pile")
    Path("teacher").rename("moved")
    options = ["--model", "swapped", "--data", "pile", "--cache", cache, "--predictions", "all.csv"]
    assert "--teacher" in cli("eval", *options, status=2).stderr
    assert cli("eval", *options, "--teacher", "moved").json["images"] == 49
    assert all(row["teacher"] == CLASSES[int(re.findall(r"\d+", row["path"])[1]) % 3] for row in rows("all.csv"))


def test_a_class_that_the_model_lacks_is_a_disagreement(pile):
    config = Path("swapped/config.json")
    config.write_text(Path("teacher/config.json").read_text().replace('"red"', '"crimson"'))
    result = evaluate("swapped", "pile", cache="plain")
    assert result.images == 37 and [(each.label, each.prediction) for each in result.confusions] == [("red", "crimson")]
    restricted = evaluate("swapped", "pile", cache="plain", restrict_classes=True)
    assert "crimson" not in {each.prediction for each in restricted.confusions}


def test_agreement_is_the_runs_own_and_counts_no_learnt_image(pile):
    run = distill("run", cache="plain", val_fraction=0.3)
    result = evaluate("run", "pile", cache="plain")
    assert result.agreement == pytest.approx(run.agreement)
    assert result.images == run.validation_images == 37 - result.left_out

    notes = Path("run/model/logitcache.json")
    notes.write_text(notes.read_text().replace('"learnt"', '"forgotten"'))
    with pytest.raises(logitcache.ConfigError, match="--val-fraction"):
        evaluate("run", "pile", cache="plain")


def test_labels_come_before_the_teacher_unless_they_are_no_classes(pile):
    assert "--cache" in cli("eval", "--model", "teacher", "--data", "pile", status=2).stderr
    assert evaluate("teacher", "val", cache="plain").agreement is None
    make_images("years", 6, seed=5, classes=["last year", "this year"])
    assert evaluate("teacher", "years", cache="plain").agreement == 100


def test_agreement_on_tags(empty):
    make_tagged("data", 16)
    Path("data/labels.csv").unlink()
    Path("data/0-0.png").unlink()  # it has no tag, so its likeliest is a tie
    logitcache.save(logitcache.SaveConfig(teacher=tag_teacher(), unlabelled="data", task="multilabel", augment="plain"))
    assert evaluate(tag_teacher(), "data", cache="cache").agreement == 100
    blind = tag_teacher()
    blind.module.head.weight.data[2] = 0
    assert evaluate(blind, "data", cache="cache").agreement < 90
    assert sum("not red teacher: " in caption for caption in captions()) == 8


@pytest.mark.slow
def test_two_ranks_write_the_same_page(pile):
    flatten("val", "pile")
    for data in (["--data", "val"], ["--data", "pile", "--cache", "plain"]):
        alone, shown = cli("eval", "--model", "swapped", *data, "--html", PAGE).json, list(matrices())
        PAGE.unlink()
        assert (
            on_ranks(2, "eval", "--model", "swapped", *data, "--html", PAGE).json["confusions"] == alone["confusions"]
        )
        assert list(matrices()) == shown
