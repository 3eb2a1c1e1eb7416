"""`-c qat`: the student trains on what its int8 file will compute."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import STUDENT, assert_same_weights, cli, distill, log_lines, plain_timm, views

from logitcache.exporting.portable import Portable
from logitcache.models import loading
from logitcache.models.model import Normalize
from logitcache.training import methods
from logitcache.training.methods.parts.contract import Setup

pytest.importorskip("torchao")


def ranges_of(run):
    return json.loads(Path(run, "model/logitcache.json").read_text())["int8_ranges"]


@pytest.mark.slow
def test_a_new_student_learns_and_is_exported_with_no_images(project):
    """timm starts each block's last BatchNorm at 0, which must not be divided by."""
    pytest.importorskip("onnxruntime")
    arguments = ["--student", "resnet10t", *STUDENT, "--val", "val", "--epochs", "8", "--output", "run"]
    result = cli("distill", "-c", "qat", *arguments, "--set", "model_ema_decay=0.5").json
    cli("distill", *arguments, "--output", "float")
    losses, in_float = ([line["loss"] for line in log_lines(run)] for run in ("run", "float"))
    assert losses != in_float and losses == pytest.approx(in_float, rel=0.15)
    assert len(ranges_of("run")) == 16
    assert cli("eval", "--model", "run", "--data", "val").json["loss"] == pytest.approx(result["loss"], abs=1e-4)
    images = views("cache", 0)[0]
    shutil.rmtree("cache")
    exporting = ["export", "--model", "run", "--int8", "--output", "run.onnx"]
    assert "judged on images" in cli(*exporting, status=2).stderr
    exported = cli(*exporting, "--set", "allow_unjudged=true").json
    assert (exported["precision"], exported["top1"]) == ("int8", None)
    got = loading.load("run.onnx").try_on(images).softmax(1)
    assert 0 < (got - plain_timm("run/model", images)).abs().mean() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("name", ["teacher", "test_efficientnet"])
def test_training_rounds_where_the_file_does(project, name):
    torch.manual_seed(0)
    model = replace(loading.load(name, pretrained=False), size=(32, 32))
    images = views("cache", 0)[0].contiguous()
    inputs = Normalize(model.mean, model.std)(images)
    with torch.no_grad():
        for _ in range(0 if model.trained else 40):
            model.module.train()(inputs)  # settles BatchNorm's statistics
    setup = methods.apply_transforms(["qat"], {}, Setup(model))
    (qat,), student = setup.transforms, setup.student.module.train()
    for layer in student.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.eval()
    qat.begin(0)
    simulated = student(inputs).detach()

    portable = Portable(qat.export(setup.student))
    learnt, measured = portable.learnt_ranges, portable.graph.calibrate([images])
    assert learnt.keys() == measured.keys()
    for key, ranges in learnt.items():
        width = max(high - low for low, high in measured[key])
        torch.testing.assert_close(torch.tensor(ranges), torch.tensor(measured[key]), atol=0.15 * width, rtol=0)
    rounding = (portable.graph.module(learnt)(images) - model.try_on(images)).abs().mean()
    assert 0.5 * rounding < (simulated - model.try_on(images)).abs().mean() < 2 * rounding


@pytest.mark.slow
def test_a_resumed_run_ends_as_an_unbroken_one(project):
    distill("whole", "teacher", transform="qat")
    shutil.copytree("whole", "resumed", ignore=shutil.ignore_patterns("model", "000002-*"))
    assert len(list(Path("resumed/checkpoints").iterdir())) == 1
    distill("resumed", "teacher", transform="qat")
    assert_same_weights("whole", "resumed")
    assert ranges_of("resumed") == ranges_of("whole")


@pytest.mark.parametrize("chain", ["[dbb, qat]", "[qat, dbb]"])
def test_it_is_not_chained(project, chain):
    refused = cli("distill", "--student", "resnet10t", *STUDENT, "--set", f"transform={chain}", status=2)
    assert "qat" in refused.stderr and "dbb" in refused.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_step_is_replayed_as_a_cuda_graph(project):
    settings = {"transform": "qat", "device": "cuda", "epochs": 4, "lr": 1e-4, "val": "val"}
    assert distill("graphed", "teacher", graphs=True, **settings).top1 > 90
    distill("eager", "teacher", graphs=False, **settings)
    graphed, eager = (torch.tensor(list(ranges_of(run).values())) for run in ("graphed", "eager"))
    torch.testing.assert_close(graphed, eager, rtol=0.1, atol=0.1)
