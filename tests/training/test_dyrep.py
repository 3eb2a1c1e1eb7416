"""Branches grow and are cut without changing the outputs, and the export is the original architecture."""

import copy
from pathlib import Path

import pytest
import timm
import torch
from support import STUDENT, TINY, cli, distill, log_lines
from torch import nn

import logitcache
from logitcache.models import loading
from logitcache.training import methods
from logitcache.training.methods import dyrep
from logitcache.training.methods.parts import branches
from logitcache.training.methods.parts.branches import Block
from logitcache.training.methods.parts.contract import Setup
from logitcache.training.methods.parts.reshaping import RunFacts


def disturb(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        for _ in range(10):
            module.train()(torch.randn(8, 3, 32, 32) + 0.3)


def started(name, arguments, **settings):
    torch.manual_seed(0)
    model = loading.load(name, arguments, pretrained=False)
    model.size = (32, 32)
    disturb(model.module)
    setup = methods.apply_transforms(["dyrep"], settings, Setup(model))
    student, (transform,) = setup.student.module, setup.transforms
    average = copy.deepcopy(student)
    disturb(average)
    transform.start(RunFacts(student, average, 60, 8, (), False, lambda _: iter(torch.randn(2, 8, 3, 32, 32))))
    return setup, transform


@pytest.mark.parametrize(
    ("name", "arguments", "lacking"),
    [("resnet10t", TINY, set()), ("test_efficientnet", {"bn_eps": 1e-3}, {"identity"})],
)
def test_growing_cutting_and_folding_keep_the_outputs_of_the_student_and_of_its_average(name, arguments, lacking):
    (setup, transform), images = started(name, arguments), torch.randn(4, 3, 33, 38)
    modules, grown, folded = transform.run.modules, set(), []
    for step in range(len(transform.saliency)):
        before = [module.eval()(images) for module in modules]
        facts = transform.reshape(step)
        torch.testing.assert_close([module.eval()(images) for module in modules], before, atol=1e-4, rtol=1e-4)
        folded += facts["folded"]
        for module in modules:
            block = module.get_submodule(facts["grown"])
            grown |= set(block.branches)
            nn.init.constant_(block.branches["row" if step % 2 else "chain"][-1].weight, 0.5)
    assert grown == {name.rpartition(".")[2] for name in folded} == set(branches.KINDS) - lacking
    exported = methods.exported(setup.transforms, setup.student).module
    plain = timm.create_model(name, **arguments)
    plain.load_state_dict(exported.state_dict())
    torch.testing.assert_close(plain.eval()(images), modules[0].eval()(images), atol=1e-4, rtol=1e-4)


def test_growing_hardly_changes_the_outputs_in_training_mode():
    (_, transform), images = started("resnet10t", TINY), torch.randn(16, 3, 32, 32) + 0.3
    student = transform.run.student
    before = student.train()(images)
    transform.reshape(1)
    assert (student.train()(images) - before).norm() < 0.01 * before.norm()


def test_the_convolution_with_the_largest_absolute_saliency_grows():
    setup, transform = started("resnet10t", TINY)
    student, expected = transform.run.student, {}
    for step in range(2):
        student.zero_grad()
        student.train()(torch.randn(8, 3, 32, 32)).square().mean().backward()
        transform.end(step)
        for name in branches.sites(setup.student, "dyrep"):
            weight = student.get_submodule(name).weight
            expected[name] = expected.get(name, 0) + (weight.grad * weight).abs().sum().item()
    assert transform.saliency.tolist() == pytest.approx(list(expected.values()), rel=1e-4)
    assert transform.reshape(2)["grown"] == max(expected, key=expected.get) and not transform.saliency.any()


def test_random_growth_ignores_the_saliency():
    _, transform = started("resnet10t", TINY, grow="random")
    grown = []
    for step in range(4):
        transform.saliency.copy_(-torch.arange(len(transform.saliency)))
        grown.append(transform.reshape(step)["grown"])
    assert len(set(grown)) == 4 and grown != ["conv1.0", "conv1.3", "conv1.6", "layer1.0.conv1"]


@pytest.mark.parametrize(
    ("scales", "weak"),
    [
        ([0.02, 0.04, 0.06], []),  # too alike to judge
        ([0.02, -0.6, 0.22], ["point"]),  # the last is below the mean, but not below a tenth
        ([0.01, 0.02, 0.18], ["point", "chain"]),  # the last is below a tenth, but not below the mean
    ],
)
def test_which_branches_are_weak(scales, weak):
    block = Block(nn.Conv2d(4, 4, 3, padding=1), "after", ["point", "chain", "pool"])
    nn.init.constant_(block.square[1].weight, 2)
    for branch, scale in zip(block.branches.values(), scales):
        nn.init.constant_(branch[-1].weight, scale)
    assert dyrep.weak_branches(block) == weak


def test_the_best_epoch_is_exported_in_the_original_architecture_although_more_has_grown_since(project):
    for old, new in (("red", "other"), ("blue", "red"), ("other", "blue")):  # so that learning raises the loss
        Path("val", old).rename(Path("val", new))
    command = ["distill", "-c", "dyrep", "--student", "resnet10t", *STUDENT, "--val", "val", "--output", "run"]
    result = cli(*command, "--epochs", "4", "--set", "eval_metric=loss").json
    assert [line["step"] for line in log_lines("run", "dyrep")] == [5, 9, 13, 17] and result["best_epoch"] < 4
    plain = timm.create_model("local-dir:run/model", pretrained=True)
    assert sum(parameter.numel() for parameter in plain.parameters()) == result["parameters"]
    assert cli("eval", "--model", "run", "--data", "val").json["loss"] == pytest.approx(result["loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"student": "test_vit", "model_kwargs": {}}, "cannot be trained with dyrep: it has no evenly padded"),
        ({"freeze_bn": True}, "Switch freeze_bn off"),
        ({"transform": ["dbb", "dyrep"]}, "dyrep has none to add"),
        ({"transform": ["dyrep", "sandwich"]}, "dyrep and sandwich cannot be chained"),
    ],
)
def test_refusals(project, settings, words):
    with pytest.raises(logitcache.ConfigError, match=words):
        distill("run", **{"transform": "dyrep", **settings})
    assert not Path("run").exists()
