"""`compare`: what it measures, how it ranks, and its page."""

import functools
import itertools
import re
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest
from shipping_support import QUICK, as_teacher, colour_net, export
from support import cli, distill
from timm.models.fastvit import MobileOneBlock
from torch import nn

import logitcache
from logitcache.cli import summaries
from logitcache.exporting import formats, latency
from logitcache.exporting.portable import Portable
from logitcache.exporting.ranking import Candidate, ranked
from logitcache.models import loading
from logitcache.models.formats import exported
from logitcache.report import comparison

pytest.importorskip("onnxruntime")


def ranking(budget_ms=None):
    figures = {"slow": (90, 9), "beaten": (70, 5), "middle": (80, 4), "tied": (80, 4.5), "<fast>": (60, 1)}
    candidates = [
        Candidate(name, top1, None, ms, (ms * 0.9, ms * 1.1), 20, 1000, 10**6, "LiteRT", "int8", (32, 32))
        for name, (top1, ms) in figures.items()
    ]
    return ranked(candidates, budget_ms, 100, "images of val", 2, "Abacus")


@pytest.mark.parametrize(("budget", "best"), [(None, "slow"), (9, "slow"), (5, "middle"), (3, "<fast>"), (0.5, None)])
def test_the_best_is_the_most_accurate_that_fits(budget, best):
    result = ranking(budget)
    assert result.best == best
    assert [each.model for each in result.models if each.unbeaten] == ["slow", "middle", "<fast>"]
    assert ("No model fits 0.5 ms. The fastest, <fast>, takes 1 ms." in summaries.compare(result)) == (best is None)


def test_the_page_plots_faster_to_the_left_and_better_higher():
    page = comparison.page(ranking(5)).decode()
    points = {name: (float(x), float(y)) for x, y, name in re.findall(r'cx="(.*?)" cy="(.*?)".*?<title>(.*?)<', page)}
    assert points["slow"][0] > points["beaten"][0] > points["middle"][0]
    assert points["slow"][1] < points["middle"][1] < points["beaten"][1]
    assert "<fast>" not in page and "2 threads" in page and "Abacus" in page


def test_models_are_timed_in_turns_and_only_when_warm():
    now, order = [0.0], []

    def call(name, seconds):
        cold = order.count(name) < latency.WARM_UP or order[-1] != name
        order.append(name)
        now[0] += 1.0 if cold else seconds

    calls = [functools.partial(call, "a", 0.002), functools.partial(call, "b", 0.03)]
    fast, slow = latency.measure(calls, 1, clock=lambda: now[0])
    assert (fast.median, *fast.quartiles, slow.median, slow.calls) == pytest.approx((2, 2, 2, 30, latency.ROUNDS))
    assert sum(one != other for one, other in itertools.pairwise(order)) > 2 * latency.ROUNDS


def test_waiting_for_a_core_is_not_taken_for_latency():
    calls = [functools.partial(time.sleep, 0.002)]  # as when other jobs have the core
    assert latency.on_this_machine(calls, 0.001, threads=1)[1] == "cpu"
    assert latency.on_this_machine(calls, 0.001, threads=2)[1] == "wall"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """One that is always right, and one that takes red for blue and blue for red."""
    folder, wrong = tmp_path_factory.mktemp("files"), colour_net(layers=1)
    wrong.module[-1].weight.data = wrong.module[-1].weight.data.flip(0)
    export(wrong, folder / "wrong.onnx")
    export(colour_net(layers=1), folder / "right.onnx")
    return ["--model", folder / "wrong.onnx", "--model", folder / "right.onnx"]


@pytest.mark.slow
def test_untrained_models_are_timed_in_int8_at_the_size_asked_for(files):
    models = [colour_net(layers=1), files[3]]
    config = logitcache.CompareConfig(model=models, int8=True, img_size=32, only_time=True, timing_seconds=0.01)
    converted, file = logitcache.compare(config).models
    assert (converted.precision, converted.img_size, converted.macs) == ("int8", (32, 32), 32 * 32 * 3 * 4 + 4 * 3)
    assert (file.precision, file.img_size, file.top1) == ("float", (16, 16), None)


def test_runs_and_files_side_by_side(project, files):
    run = distill("runs/a", val="val")
    result = cli("compare", "--model", "runs", *files, "--data", "val", "--html", "page.html", *QUICK).json
    student, wrong, right = result["models"]
    assert (student["model"], student["top1"], student["macs"]) == ("runs/a", run.top1, run.macs)
    assert (wrong["top1"], right["top1"]) == pytest.approx((100 / 3, 100))
    assert (right["bytes"], right["macs"]) == (files[3].stat().st_size, 16 * 16 * 3 * 4 + 4 * 3)
    assert right["quartiles_ms"][0] <= right["latency_ms"] <= right["quartiles_ms"][1]
    best = max(result["models"], key=lambda each: (each["top1"], -each["latency_ms"]))
    assert result["best"] == best["model"] and result["threads"] == 1
    assert "right.onnx" in (page := Path("page.html").read_text()) and str(files[3].parent) not in page
    assert cli("compare", *files, "--data", "val", "--budget-ms", "1e-9", *QUICK).json["best"] is None


def test_models_are_not_ranked_on_different_images(project, files):
    export(replace(colour_net(layers=1), classes=["blue", "green", "pink"]), "pink.onnx")
    refused = cli("compare", *files, "--model", "pink.onnx", "--data", "val", status=2)
    assert "right.onnx 12, pink.onnx 8" in refused.stderr


def test_with_no_labels_the_teacher_ranks_them(project, files):
    Path("photos").mkdir()
    for path in Path("val").glob("*/*"):
        shutil.copy(path, "photos")

    def agreements(*arguments):
        result = cli("compare", *files, *arguments, *QUICK).json
        assert (result["ranked_by"], result["best"], result["models"][1]["top1"]) == ("agreement", str(files[3]), None)
        return [round(each["agreement"]) for each in result["models"]], result["scored_on"]

    assert agreements("--data", "photos") == ([33, 100], "images of photos")
    assert "score_learnt" in cli("compare", *files, status=2).stderr
    assert agreements("--set", "score_learnt=true")[1] == "images of cache"
    Path("teacher").rename("elsewhere")
    assert agreements("--set", "score_learnt=true")[1] == "stored views of images of cache"
    Path("cache").rename("old")
    assert "--teacher" in cli("compare", *files, "--data", "photos", status=2).stderr
    assert agreements("--data", "photos", "--teacher", "elsewhere")[0] == [33, 100]
    timed = cli("compare", *files, *QUICK).json
    assert (timed["best"], timed["ranked_by"]) == (None, None) and timed["models"][0]["latency_ms"] > 0


@pytest.mark.slow
def test_a_run_is_scored_on_the_images_that_it_held_out(project, monkeypatch):
    Path("cache").rename("other")
    run = distill("run", cache="other", val_fraction=0.3)
    result = logitcache.compare(logitcache.CompareConfig(model="run", timing_seconds=0.02))
    assert (result.models[0].top1, result.scored_on) == (run.top1, "validation images of other")
    assert result.images == cli("eval", "--model", "run", "--data", "data", "--val-fraction", "0.3").json["images"]
    export("run")
    assert cli("compare", "--model", "model.onnx", "--cache", "other", *QUICK).json["images"] == result.images
    monkeypatch.chdir("..")
    assert cli("compare", "--model", "project/run", *QUICK).json["images"] == result.images


def test_a_cache_that_was_only_found_is_passed_over_if_its_images_are_gone(project, files):
    Path("data").rename("moved")
    timed = cli("compare", *files, *QUICK)
    assert timed.json["ranked_by"] is None and "Going on without the cache" in timed.stderr
    assert "no longer at" in cli("compare", *files, "--cache", "cache", status=3).stderr


def test_a_headless_model_is_timed_where_nothing_can_score_it(project):
    headless = colour_net(layers=1)
    export(replace(headless, module=headless.module[:-1], classes=None, headless=True), "features.onnx")
    assert cli("compare", "--model", "features.onnx", *QUICK).json["ranked_by"] is None


def test_macs_are_those_of_the_folded_network():
    block = MobileOneBlock(3, 3, 3, num_conv_branches=4)
    network = nn.Sequential(block, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    portable = Portable(loading.load(as_teacher(network)))
    assert exported.runtime_of(portable.convert(formats.BY_SUFFIX[".onnx"])[0]).metadata["macs"] == 16 * 16 * 3 * 3 * 9
