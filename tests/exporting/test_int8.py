"""`export --int8`: calibration, the figures that it reports, and what it does when accuracy is lost."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from shipping_support import as_teacher, colour_net, drowned_net, export
from support import cli, everything_in, make_images, plain_timm, views
from torch import nn

import logitcache
from logitcache.exporting import judging
from logitcache.exporting.formats import BY_SUFFIX, Job
from logitcache.exporting.int8 import Int8Graph
from logitcache.exporting.judging import Answers, Judge, by_turns
from logitcache.models import loading
from logitcache.models.output_kinds import SOFTMAX
from logitcache.runtime.devices import Compute
from logitcache.runtime.processes import WorkerOptions
from logitcache.scoring.image_finder import ImageFinder

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def operators_as_run(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "fused.onnx"
    onnxruntime.InferenceSession(path, options)
    return [node.op_type for node in onnx.load("fused.onnx").graph.node]


def int8_file(network, inputs):
    """Its bytes and its runtime, calibrated on `inputs`."""
    graph, kind = Int8Graph(network, inputs), BY_SUFFIX[".onnx"]
    return kind.make(Job(graph.module(graph.calibrate([inputs]), kind.activations), inputs, "x", "y", {}, int8=True))


def test_every_layer_of_a_resnet_runs_in_integers_and_scores_as_reported(project):
    run = cli("export", "--model", "teacher", "--output", "t.onnx", "--int8", "--cache", "cache", "--data", "val")
    assert "Calibrating on 37 images of cache" in run.stderr
    result = run.json
    assert (result["precision"], result["images"], result["float_layers"]) == ("int8", 12, [])
    assert result["float_top1"] == cli("eval", "--model", "teacher", "--data", "val").json["top1"] > 90
    assert result["top1"] == cli("eval", "--model", "t.onnx", "--data", "val").json["top1"] > 90
    operators = operators_as_run("t.onnx")
    assert operators.count("QLinearConv") == 15 and "QGemm" in operators and "Conv" not in operators
    inputs = {"images": views("cache", 0)[0].contiguous().numpy()}
    (logits,) = onnxruntime.InferenceSession("t.onnx").run(None, inputs)
    assert (torch.tensor(logits).softmax(1) - plain_timm("teacher", torch.tensor(inputs["images"]))).abs().mean() < 0.02
    assert str(Path(logitcache.__file__).parent).encode() not in Path("t.onnx").read_bytes()


@pytest.mark.slow
def test_the_sensitive_layers_stay_in_float(project):
    result = export(colour_net(outliers=[3]), int8=True, data="val", cache="cache")
    assert (result.float_layers, result.top1, result.float_top1) == (["6", "10"], 100, 100)  # and its reader
    operators = operators_as_run("model.onnx")
    assert operators.count("QLinearConv") == 3 and "QGemm" not in operators


@pytest.mark.slow
def test_a_float_layer_between_int8_ones_is_not_rounded_by_the_runtime(project):
    result = export(drowned_net(), int8=True, data="val", cache="cache")
    assert (result.float_layers, result.top1) == (["2"], 100)
    assert operators_as_run("model.onnx").count("QLinearConv") == 3


@pytest.mark.slow
def test_a_model_that_int8_ruins_is_refused_and_qat_is_named(project):
    ruined, before = colour_net(outliers=[0, 1], layers=2), everything_in(".")
    with pytest.raises(logitcache.LogitcacheError, match=r"max_loss=1 .*falls from 100.00 to 33.33.*-c qat"):
        export(ruined, int8=True, data="val", cache="cache")
    assert everything_in(".") == before
    assert export(ruined, int8=True, data="val", cache="cache", max_loss=70).loss == pytest.approx(200 / 3)


def test_with_no_labels_the_loss_is_estimated(project):
    result = export(colour_net(outliers=[0], layers=1), int8=True, max_loss=100)  # the cache is found by its classes
    assert (result.top1, result.float_top1, result.images) == (None, None, 37)
    assert result.agreement < 40 and result.loss > 60


def test_only_a_swap_of_classes_that_were_far_apart_counts_as_a_loss():
    model = loading.load(colour_net())
    expected = torch.tensor([[0.5, 0.49, 0.01], [0.9, 0.06, 0.04]]).log()
    assert model.output.estimated_loss(expected[:, [1, 0, 2]], expected) == pytest.approx(
        100 * (0.01 + 0.84) / 2, abs=1e-3
    )
    assert model.output.estimated_loss(2 * expected, expected) == 0


def judged(lost, count, rare=0, margin=8.0):
    """The faults of a file that turns `lost` of the first class, of which there are `rare` or half, into the second."""
    first = rare or count // 2
    expected = margin * torch.eye(2)[(torch.arange(count) >= first).long()]
    outputs = torch.cat([expected[:lost].flip(1), expected[lost:]])
    answers = Answers.__new__(Answers)
    answers.outputs, answers.classes, answers.kind = expected, ["faulty", "good"], SOFTMAX
    answers.of = lambda file, chosen: outputs[chosen]
    config = logitcache.ExportConfig(model="m", output="m.onnx", int8=True)
    return str(Judge(None, answers, None, config, None)(SimpleNamespace(output=SOFTMAX)))


def test_the_limit_is_in_points_and_holds_for_each_class():
    assert not judged(5, 500) and "estimated loss" in judged(6, 500)
    assert judged(2, 5000, rare=3) == "it loses 2 of the 3 images of faulty"
    assert not judged(2, 5000, rare=3, margin=0.1)  # they were nearly tied
    assert "20 of the 30" in judged(20, 5000, rare=30, margin=0.1)


def test_a_file_that_cannot_be_judged_is_not_written(project):
    shutil.rmtree("cache")
    with pytest.raises(logitcache.ConfigError, match="12 images"):
        export(colour_net(), int8=True, data="val")
    shutil.rmtree("data/red")
    with pytest.raises(logitcache.ConfigError, match="finds red in none"):
        export(colour_net(), int8=True, data="data")
    assert not Path("model.onnx").exists()
    assert export(colour_net(), int8=True, data="data", allow_unjudged=True).top1 == 100


@pytest.mark.parametrize(("per_class", "seen"), [(1, [8]), (5, [16, 32]), (1000, [48])])
def test_the_float_model_sees_more_images_only_while_a_class_is_rare(empty, monkeypatch, per_class, seen):
    make_images("data", 48)
    monkeypatch.setattr(judging, "JUDGED", 8)
    monkeypatch.setattr(judging, "PER_CLASS", per_class)
    model, config = loading.load(colour_net()), logitcache.ExportConfig(model="m", output="m.onnx", data="data")
    images = ImageFinder(config, ["m"], [model]).training()
    answers = Answers(model, [images], Compute(torch.device("cpu"), "fp32", WorkerOptions()))
    assert len(answers.outputs) == len(answers.parts[0]) and len(answers.outputs) in seen
    torch.testing.assert_close(answers.outputs, answers.of(model, np.arange(len(answers.outputs))))


def test_a_rare_class_takes_its_turn_in_every_batch():
    order = by_turns([np.arange(1000), np.array([1000])], 256, repeat=True)
    assert (order.reshape(8, 32) == 1000).sum(1).tolist() == [16] * 8 and len(set(order)) == 129


def test_a_channel_that_batchnorm_has_switched_off_keeps_its_bias(project):
    """Its weights are 0 after folding, and its bias must still fit the runtime's int32."""
    teacher = colour_net(layers=1)
    norm = nn.BatchNorm2d(4)
    norm.weight.data[3], norm.bias.data[3] = 0, 0.5
    teacher.module[-1].weight.data[0, 3] = 2
    module = nn.Sequential(teacher.module[0], norm, *teacher.module[1:])
    assert export(as_teacher(module), int8=True, data="val", allow_unjudged=True).error < 0.1


def test_large_products_add_up_on_any_processor():
    """With 127 levels each pair of these products would overflow 16 bits, in which x86 without VNNI adds them."""
    network, ones = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False)), torch.ones(2, 8, 4, 4)
    network[0].weight.data.fill_(1)
    _, runtime = int8_file(network, ones)
    assert runtime(ones.numpy()) == pytest.approx(8, abs=0.05)


@pytest.mark.parametrize("scale", [1, 2])
def test_layers_with_equal_integers_open_with_the_exact_kernels(scale):
    """With the same scale torch merges the dequantising nodes, and with another only their integers."""
    network, ones = nn.Sequential(*(nn.Conv2d(4, 4, 1, bias=False) for _ in range(3))), torch.ones(2, 4, 4, 4)
    for layer, weight in zip(network, (1, scale, 1)):
        layer.weight.data.fill_(weight)
    data, _ = int8_file(network, ones)
    onnx.checker.check_model(data)
    layers = [node for node in onnx.load_from_string(data).graph.node if node.op_type == "Conv"]
    assert len({node.input[1] for node in layers}) == 3
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # as apps for version 0.2's files do
    (outputs,) = onnxruntime.InferenceSession(data, options).run(None, {"x": ones.numpy()})
    assert outputs == pytest.approx(64 * scale, rel=0.01)


def test_ranges_are_those_after_batchnorm_and_relu():
    conv, norm = nn.Conv2d(1, 1, 1, bias=False), nn.BatchNorm2d(1, eps=1e-9)
    conv.weight.data.fill_(2)
    norm.bias.data.fill_(-1)
    batches = [torch.tensor([-3.0, high]).view(2, 1, 1, 1) for high in (2, 4)]
    graph = Int8Graph(nn.Sequential(conv, norm, nn.ReLU(inplace=True)), batches[0])
    assert graph.calibrate(batches) == {"0": ((-3, 3), (0, 5))}


def test_refusals_name_the_way_out(project):
    arguments = ["export", "--model", "teacher", "--output"]
    assert ".tflite or .pte" in cli(*arguments, "t.bin", status=2).stderr
    assert "Add --int8" in cli(*arguments, "t.onnx", "--set", "max_loss=2", status=2).stderr
    assert "no cache at other" in cli(*arguments, "t.onnx", "--int8", "--cache", "other", status=2).stderr
    shutil.rmtree("cache")
    assert "--cache or --data" in cli(*arguments, "t.onnx", "--int8", status=2).stderr
    assert not Path("t.onnx").exists()
