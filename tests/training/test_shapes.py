"""Students that are trained in one shape and exported in another."""

import csv
from pathlib import Path
from xml.etree import ElementTree

import pytest
import timm
import torch
from safetensors.torch import load_file
from support import CLASSES, STUDENT, TINY, cli, log_lines

import logitcache
from logitcache.config.recipe import DataFacts
from logitcache.models import loading, students
from logitcache.models.model import Normalize
from logitcache.training import methods
from logitcache.training.methods.parts.contract import Setup
from logitcache.training.step.student_loss import StudentLoss

DISTILL = ["distill", "--student", "resnet10t", *STUDENT, "--val", "val", "--epochs", "2", "--output", "run"]
WIDE = {"channels": [16, 32, 32, 32]}


def transformed(spec, name, arguments=None, **settings):
    torch.manual_seed(0)
    config = logitcache.TrainConfig(
        model=spec, data=".", transform=name, img_size=32, model_kwargs=arguments or {}, pretrained=False, **settings
    )
    model = students.build(spec, CLASSES, config, DataFacts(37, 32, (1, 1), 0))
    return model, methods.apply_transforms(config.transforms, config.transform_kwargs, Setup(model, config))


def disturb(module):
    """As after training: no weight or statistic has its initial value."""
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    for _ in range(30):
        module.train()(torch.randn(8, 3, 32, 32) + 0.3)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("resnet10t", TINY), ("resnext26ts", {}), ("test_efficientnet", {}), ("test_resnet", {"output_stride": 16})],
)
def test_folded_blocks_give_their_training_time_outputs(name, arguments):
    model, setup = transformed(name, "dbb", arguments)
    with torch.no_grad():
        disturb(setup.student.module)
    model.module.load_state_dict(methods.exported(setup.transforms, setup.student).module.state_dict())
    images = torch.randn(4, 3, 33, 38)
    torch.testing.assert_close(model.module.eval()(images), setup.student.module.eval()(images), atol=1e-4, rtol=0)
    assert len(list(setup.student.module.parameters())) > len(list(model.module.parameters())) + 30


def test_blocks_start_as_a_trained_students_own_convolutions(project):
    (model, setup), images = transformed("teacher", "dbb"), torch.randn(4, 3, 32, 32)
    torch.testing.assert_close(setup.student.module.eval()(images), model.module.eval()(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("resnet10t", {**WIDE, "stem_width": 8}),
        ("resnet18", {"channels": [64, 64, 32, 32]}),
        ("seresnet50t", {**WIDE, "layers": [1, 1, 1, 1]}),
        ("resnetblur18", WIDE),
    ],
)
def test_extracted_widths_give_their_training_time_outputs(name, arguments):
    (model, setup), images = transformed(name, "sandwich", arguments), torch.randn(8, 3, 32, 32)
    disturb(setup.student.module)
    others, sizes = methods.variants(setup.transforms, setup.student), [students.cost(model)[1]]
    for width in (0.75, 0.5, 0.25):
        other = others[f"width-{width}"]
        plain = timm.create_model(name, num_classes=3, **other.arguments)
        plain.load_state_dict(other.module.state_dict())
        torch.testing.assert_close(
            plain(images), setup.transforms[-1].run(setup.student.module, width, images), atol=1e-4, rtol=0
        )
        sizes.append(students.cost(other)[1])
    assert sizes == sorted(set(sizes), reverse=True)


@pytest.mark.parametrize("transform", ["sandwich", ["dbb", "sandwich"]])
def test_other_families_are_cut_to_their_widths(transform):
    (model, setup), images = transformed("test_efficientnet", transform), torch.randn(8, 3, 32, 32)
    disturb(setup.student.module)
    sandwich, sizes = setup.transforms[-1], [students.cost(model)[1]]
    for width, other in zip((0.75, 0.5, 0.25), sandwich.variants(setup.student).values()):
        torch.testing.assert_close(other.module.train()(images), sandwich.run(setup.student.module, width, images))
        exported = methods.exported(setup.transforms[:-1], other)
        built = loading.create("test_efficientnet", {**exported.arguments, "num_classes": 3})
        built.load_state_dict(exported.module.state_dict())
        sizes.append(students.cost(exported)[1])
    assert sizes == sorted(set(sizes), reverse=True) and sizes[-1] < sizes[0] / 5


def test_the_cut_widths_of_a_run_score_what_was_reported(project):
    student = ["--student", "test_efficientnet", "--img-size", "32", "-b", "8", "--epochs", "1", "--val", "val"]
    shapes = cli(
        "distill", "-c", "sandwich", *student, "--no-pretrained", "--set", "transform_kwargs.widths=[0.5]"
    ).json["shapes"]
    assert shapes[1]["macs"] < shapes[0]["macs"] / 2
    for shape in shapes:
        assert cli("eval", "--model", shape["model"], "--data", "val").json["top1"] == shape["top1"]


@pytest.mark.parametrize("teacher", ["cache", "widest"])
def test_a_step_adds_the_widest_the_narrowest_and_two_random_widths(project, monkeypatch, teacher):
    drawn, forward = set(), StudentLoss.forward

    def watched(self, batch, answer):
        loss, _, logits = output = forward(self, batch, answer)
        widths, target = self.transforms["sandwich"].widths, answer.log_probs.softmax(1)
        pairs = [(logits, target)]
        for width in widths:
            narrow = self.transforms["sandwich"].run(self.student, width, self.normalize(batch.images))
            pairs.append((narrow, target if teacher == "cache" else logits.softmax(1)))
        slow = sum(torch.nn.functional.kl_div(z.log_softmax(1), p, reduction="batchmean") for z, p in pairs)
        assert loss.item() == pytest.approx(slow.item(), rel=1e-4) and widths[0] == 0.25 and len(set(widths)) == 3
        drawn.update(widths)
        return output

    monkeypatch.setattr(StudentLoss, "forward", watched)
    cli(
        *DISTILL, "-c", "sandwich", "--temperature", "1", "--set", f"transform_kwargs.from_widest={teacher == 'widest'}"
    )
    assert len(drawn) > 6


def test_the_widest_teaches_also_where_there_is_no_teacher(project):
    train = ["train", "-c", "sandwich", "--model", "resnet10t", *STUDENT, "--data", "data", "--epochs", "1"]
    for value in ("true", "false"):
        cli(*train, "--output", value, "--set", f"transform_kwargs.from_widest={value}")
    assert log_lines("true")[0]["loss"] > log_lines("false")[0]["loss"] + 1


def test_every_width_is_a_timm_model_that_scores_what_was_reported(project):
    shapes = cli(*DISTILL, "-c", "sandwich", "--set", "model_ema_decay=0.5").json["shapes"]
    assert [Path(shape["model"]).name for shape in shapes] == ["model", "width-0.75", "width-0.5", "width-0.25"]
    with open("run/models.csv", newline="") as file:
        assert [int(row["macs"]) for row in csv.DictReader(file)] == [shape["macs"] for shape in shapes]
    assert len(ElementTree.parse("run/models.svg").findall("{*}circle")) == 4
    for shape in shapes:
        plain = timm.create_model(f"local-dir:{shape['model']}", pretrained=True)
        assert sum(parameter.numel() for parameter in plain.parameters()) == shape["parameters"]
        assert plain.bn1.num_batches_tracked == 10
        assert cli("eval", "--model", shape["model"], "--data", "val").json["top1"] == shape["top1"]


def test_chained_transforms_train_branches_at_every_width_and_export_plain_models(project):
    chain = ["--set", "transform=[dbb, sandwich]", "--set", "transform_kwargs={widths: [0.5], random_widths: 0}"]
    shapes = cli(*DISTILL, *chain).json["shapes"]
    trained = torch.load(max(Path("run/checkpoints").iterdir()))["model"]
    assert any(".chain." in name for name in trained) and not any(name.startswith("narrow_only") for name in trained)
    assert [Path(shape["model"]).name for shape in shapes] == ["model", "width-0.5"]
    for shape in shapes:
        plain = timm.create_model(f"local-dir:{shape['model']}", pretrained=True)
        assert sum(parameter.numel() for parameter in plain.parameters()) == shape["parameters"]
        assert cli("eval", "--model", shape["model"], "--data", "val").json["top1"] == shape["top1"]


def test_a_folded_run_scores_what_it_reported(project):
    result = cli(*DISTILL, "-c", "dbb").json
    assert cli("eval", "--model", "run", "--data", "val").json["loss"] == pytest.approx(result["loss"], abs=1e-4)
    assert result["parameters"] == cli(*DISTILL, "--output", "plain").json["parameters"]


def test_recalibration_averages_the_first_batches_and_leaves_training_alone(project, monkeypatch):
    batches, forward = [], StudentLoss.forward
    monkeypatch.setattr(StudentLoss, "forward", lambda self, batch, t: batches.append(batch) or forward(self, batch, t))
    result = cli(*DISTILL, "--set", "recalibrate_bn=3").json
    model = timm.create_model("local-dir:run/model", pretrained=True)
    normalize = Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    means = torch.stack([model.conv1[0](normalize(batch.images)).mean((0, 2, 3)) for batch in batches[:3]])
    torch.testing.assert_close(load_file("run/model/model.safetensors")["conv1.1.running_mean"], means.mean(0))
    assert cli("eval", "--model", "run", "--data", "val").json["loss"] == pytest.approx(result["loss"], abs=1e-4)
    cli(*DISTILL, "--output", "plain")
    assert [line["loss"] for line in log_lines("run")] == [line["loss"] for line in log_lines("plain")]


class Leaky(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(3, 3, 3, padding=1, bias=False), torch.nn.BatchNorm2d(3)

    def forward(self, images):
        return (self.norm(inner := self.conv(images)) + inner).mean((2, 3))


@pytest.mark.parametrize(
    ("spec", "name", "settings", "words"),
    [
        ("test_vit", "dbb", {}, "no evenly padded"),
        (Leaky(), "dbb", {}, "feeds more than its BatchNorm"),
        ("test_efficientnet_gn", "sandwich", {}, "hardly be narrowed. The channels of bn1, "),
        ("resnet10t", "sandwich", {"freeze_bn": True}, "freeze_bn"),
        ("resnet10t", "sandwich", {"transform_kwargs": {"widths": [2]}}, "Bad value for 'widths'"),
        ("resnet10t", ["sandwich", "dbb"], {}, r"must come last: write transform=\[dbb, sandwich\]"),
        ("resnet10t", ["dbb", "sandwich"], {"transform_kwargs": {"width": [1]}}, "Unknown key 'width'"),
        ("resnet10t", "sandwhich", {}, "Did you mean 'sandwich'"),
    ],
)
def test_refusals(spec, name, settings, words):
    with pytest.raises(logitcache.ConfigError, match=words):
        transformed(spec, name, **settings)


def plain_sequence(num_classes):
    layers = [torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1)]
    return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(16, num_classes))


def test_the_sandwich_takes_a_plain_sequence_of_layers():
    model, setup = transformed(f"py:{__name__}:plain_sequence", "sandwich")
    assert setup.student.module(torch.randn(2, 3, 32, 32)).shape == (2, 3)
    assert len(setup.transforms[-1].export(setup.student).module) == len(model.module)


def test_a_run_that_goes_on_at_another_size_is_told_so(project):
    cli("distill", "--student", "resnet10t", *STUDENT[:2], "--img-size", "24", "--epochs", "1", "--output", "small")
    assert "add --img-size 24x24" in cli("distill", "--student", "small", "--epochs", "1", "--output", "on").stderr
