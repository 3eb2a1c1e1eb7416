"""Each kind of file in its own runtime. `.ci/mobile` runs these in environments that have the mobile extras."""

import importlib.util
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from shipping_support import QUICK, as_teacher, colour_net, drowned_net, export
from support import cli, distill, everything_in, make_images
from torch import nn

import logitcache

PACKAGES = {"onnx": "onnxscript", "tflite": "litert_torch", "pte": "executorch"}
RUNTIMES = {"onnx": ["onnxruntime"], "tflite": ["ai_edge_litert", "mediapipe"], "pte": ["executorch"]}
PAGE = (Path(__file__).parents[2] / "docs/shipping.md").read_text()


@pytest.fixture(params=PACKAGES)
def suffix(request):
    if not importlib.util.find_spec(PACKAGES[request.param]):
        pytest.skip(f"needs {PACKAGES[request.param]}")
    return request.param


def run_the_page(runtime):
    """Runs the page's lines where logitcache and timm cannot be imported, and returns what they print."""
    blocks = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    (own,) = [block for block in blocks if runtime in block]
    code = f"import sys; sys.modules.update(logitcache=None, timm=None)\n{blocks[0]}\n{own}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    name, probability = done.stdout.split()[-2:]
    return name, float(probability)


@pytest.mark.slow
def test_float_and_int8_files_serve_every_command_and_run_alone(project, suffix):
    make_images("val", 24, seed=1)
    name, small = f"student.{suffix}", f"int8.{suffix}"
    expected = cli("eval", "--model", "teacher", "--data", "val").json
    assert cli("export", "--model", "teacher", "--output", name).json["error"] < 1e-4
    assert cli("eval", "--model", name, "--data", "val").json["loss"] == pytest.approx(expected["loss"], abs=1e-4)
    result = cli("export", "--model", "teacher", "--output", small, "--int8", "--data", "val").json
    assert (result["top1"], result["float_top1"], result["float_layers"]) == (expected["top1"], expected["top1"], [])
    assert 1e-5 < abs(cli("eval", "--model", small, "--data", "val").json["loss"] - expected["loss"]) < 0.05

    models = cli("compare", "--model", name, "--model", small, "--data", "val", *QUICK).json["models"]
    assert [(each["precision"], each["top1"]) for each in models] == [
        ("float", result["top1"]),
        ("int8", result["top1"]),
    ]
    assert models[0]["macs"] == models[1]["macs"] > 0
    assert "exported already" in cli("export", "--model", name, "--output", small, status=2).stderr

    shutil.copy(next(Path("val/green").glob("*.jpg")), "photo.jpg")
    (predicted,) = cli("predict", "--model", name, "--data", "photo.jpg").json["predictions"]
    for runtime in filter(importlib.util.find_spec, RUNTIMES[suffix]):
        assert run_the_page(runtime) == ("green", pytest.approx(predicted["probabilities"][0], abs=1e-5))
    Path(name).write_bytes(Path(name).read_bytes()[:500])
    assert "Cannot load" in cli("predict", "--model", name, "--data", "photo.jpg", status=2).stderr


@pytest.mark.slow
def test_int8_is_a_quarter_of_the_size_but_for_a_sensitive_layer(project, suffix):
    teacher = drowned_net()
    spread, gather = nn.Linear(4, 512, bias=False), nn.Linear(512, 4, bias=False)
    spread.weight.data, gather.weight.data = torch.eye(512, 4), torch.eye(4, 512)
    wide = nn.Linear(512, 512, bias=False)
    wide.weight.data = torch.eye(512)
    model = as_teacher(nn.Sequential(*teacher.module[:-1], spread, wide, gather, teacher.module[-1]))
    result = export(model, f"model.{suffix}", int8=True, data="data")
    assert (result.float_layers, result.top1) == (["2"], 100)
    assert result.bytes < 1.3 * 512 * 512


@pytest.mark.slow
def test_a_student_from_qat_is_compared_as_its_int8_file(project, suffix):
    pytest.importorskip("torchao")
    distill("run", student="teacher", transform="qat", epochs=1, lr=1e-4)
    (found,) = cli("compare", "--model", "run", "--data", "val", "--format", suffix, *QUICK).json["models"]
    assert found["precision"] == "int8" and found["top1"] > 90


@pytest.mark.slow
@pytest.mark.parametrize(
    ("outputs", "classes", "last"),
    [
        (3, ["a", "b", "c"], nn.Identity()),
        (3, ["a", "b", "c"], nn.Softmax(1)),
        (3, ["a", "b", "c"], nn.Sigmoid()),
        (1, ["no", "yes"], nn.Identity()),
        (1, ["yes"], nn.Identity()),
        (1, None, nn.Sigmoid()),
    ],
)
def test_a_file_predicts_what_its_model_does(empty, outputs, classes, last):
    torch.manual_seed(0)
    make_images("data", 6)
    layers = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, outputs), last
    model = replace(as_teacher(nn.Sequential(*layers)), classes=classes)
    export(model)
    expected, found = (
        logitcache.predict(logitcache.PredictConfig(model=each, data="data")).predictions
        for each in (model, "model.onnx")
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.classes, ours.tags) == (theirs.classes, theirs.tags)
        assert ours.probabilities == pytest.approx(theirs.probabilities, abs=1e-5)


class Bessel(nn.Module):
    def forward(self, values):
        return torch.special.bessel_y1(values + 1)


def test_an_operator_that_the_format_lacks_is_named(empty, suffix):
    model = as_teacher(nn.Sequential(*colour_net(layers=1).module, Bessel()))
    with pytest.raises(logitcache.LogitcacheError, match=r"lacks the operator aten\W+special_bessel_y1"):
        export(model, f"model.{suffix}")
    assert not everything_in(".")


@pytest.mark.parametrize(("ending", "extra"), [("tflite", "litert"), ("pte", "executorch")])
def test_a_missing_extra_is_named(project, monkeypatch, ending, extra):
    for package in ("ai_edge_litert", "executorch"):
        monkeypatch.setitem(sys.modules, package, None)
    assert f"'{extra}' extra" in cli("export", "--model", "any", "--output", f"a.{ending}", status=2).stderr
    assert f"'{extra}' extra" in cli("predict", "--model", f"a.{ending}", "--data", "val", status=2).stderr
