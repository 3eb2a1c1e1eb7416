"""A pruned student meets its budget, and is a model like any other."""

import itertools
import json
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from support import STUDENT, Command, at, cli, distill, log_lines
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import logitcache
from logitcache.models import loading
from logitcache.models.model import Model
from logitcache.models.narrowing.channels import Channels
from logitcache.training.methods.parts import budget
from logitcache.training.methods.parts.width_chain import GROUPS, WidthChain, budget_loss, group_ends
from logitcache.training.step.optimization import Optimization

SMALL = ["--no-pretrained", "--img-size", "32", "-b", "8", "--val", "val", "--epochs", "2"]
PRUNE = ["distill", "-c", "prune", "--student", "resnet10t", *STUDENT, "--output", "run"]


def true_macs(module):
    with FlopCounterMode(display=False) as counter:
        module.eval()(torch.zeros(1, 3, 32, 32))
    return counter.get_total_flops() // 2


def two_layers(first=40, second=12):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, first, 3, 2), nn.BatchNorm2d(first), nn.ReLU(), nn.Conv2d(first, second, 3, 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(second, 3))


def factory(num_classes=3):
    network = two_layers(64, 64)
    network[-1] = nn.Linear(64, num_classes)
    return network


def channels_of(module):
    return Channels(Model(module, "Net", (32, 32), (0.5,) * 3, (0.5,) * 3))


def test_the_expected_cost_is_the_mean_over_the_chain():
    channels = channels_of(two_layers())
    chain = WidthChain(channels, 1000)
    alpha = torch.randn(2, GROUPS - 1) + 1

    def outcomes(width):
        ends, reach = chain.ends[width], 1.0
        for group in range(1, GROUPS):
            if ends[group] > ends[group - 1]:
                goes_on = alpha[width, group - 1].sigmoid().item()
                yield int(ends[group - 1]), reach * (1 - goes_on)
                reach *= goes_on
        yield int(ends[-1]), reach

    pairs = itertools.product(outcomes(0), outcomes(1))
    slow = sum(p * q * true_macs(two_layers(first, second)) for (first, p), (second, q) in pairs)
    assert chain.expected_cost(alpha).item() * 1000 == pytest.approx(slow, rel=1e-5)


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_the_chain_starts_within_the_budget(share):
    channels = channels_of(two_layers(64, 64))
    chain = WidthChain(channels, share * channels.macs(channels.full))
    assert 0.95 < chain.expected_cost(chain.alpha) < 1 and not chain.has_learnt


def test_the_budget_loss():
    costs = torch.tensor([0.5, 0.95, 0.99, 1.0, 2.0])
    torch.testing.assert_close(budget_loss(costs), torch.tensor([0.5, 1, 1, 0.05, 1.05]).log())


def test_the_chain_spends_the_budget_on_the_width_that_lowers_the_loss():
    channels = channels_of(two_layers(64, 64))
    for useful in (0, 1):
        chain, gradient = WidthChain(channels, 0.4 * channels.macs(channels.full)), torch.zeros(2, GROUPS)
        gradient[useful] = -0.02
        for rate in np.linspace(0.5, 0.1, 200):
            chain.learn(gradient, rate)
        shares = chain.expected_shares(chain.alpha)
        assert 0.85 < chain.expected_cost(chain.alpha) < 1.05 and shares[useful] > shares[1 - useful] + 0.2


def test_fitting_finds_widths_in_the_range_whenever_there_are_any():
    channels = channels_of(two_layers())
    fewest, whole = group_ends(channels)[:, 0], channels.macs(channels.full)
    costs = [channels.macs(np.array(pair)) for pair in itertools.product(range(8, 41, 8), range(2, 13, 2))]
    found = []
    for limit in np.linspace(min(costs), whole, 40):
        counts = budget.fit(channels, np.array([9.0, 11.0]), fewest, limit)
        found.append(counts is not None)
        assert found[-1] == any(0.95 * limit <= cost <= limit for cost in costs)
        assert counts is None or (0.95 * limit <= channels.macs(counts) <= limit and not (counts % [8, 2]).any())
    assert any(found) and not all(found)


@pytest.mark.parametrize(("student", "macs"), [("test_resnet", 0.5), ("test_efficientnet", 300_000)])
def test_one_command_gives_a_model_within_the_budget(project, student, macs):
    command = ["distill", "-c", "prune", "--student", student, *SMALL, "--set", f"transform_kwargs.macs={macs}"]
    result = cli(*command, "--set", "transform_kwargs.search=0.6", "--output", "run").json
    whole, network = timm.create_model(student, num_classes=3), logitcache.load_model("run")
    limit = macs * true_macs(whole) if macs <= 1 else macs
    assert 0.95 * limit <= true_macs(network) == result["macs"] <= limit
    assert [line["epoch"] for line in log_lines("run", "validation")] == [2]  # none during the search
    assert cli("eval", "--model", "run", "--data", "val").json["loss"] == pytest.approx(result["loss"], abs=1e-4)
    card = Path("run/model/README.md").read_text()
    assert 'logitcache.load_model("THIS_FOLDER")' in card and f"{result['macs']:,} MACs" in card
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d) and (before := whole.get_submodule(name).out_channels) != layer.out_channels:
            assert f"| `{name}` | {before} | {layer.out_channels} |" in card
            assert before < 32 or layer.out_channels % 8 == 0
    with pytest.raises(RuntimeError, match="size mismatch"):
        timm.create_model("local-dir:run/model", pretrained=True)


def test_every_command_loads_a_pruned_folder(project):
    pruned = cli(*PRUNE, "--val", "val", "--epochs", "1").json
    assert len(cli("predict", "--model", "run", "--data", "val").json["predictions"]) == 12
    assert cli("eval", "--model", "resnet10t@run/model", "--data", "val").json["top1"] == pruned["top1"]
    cli("save", "--teacher", "run", "--unlabelled", "data", "--cache", "new", "--epochs", "1")
    more = ["distill", "--student", "run", "--epochs", "1", "-b", "8"]
    assert cli(*more, "-c", "dbb", "--output", "more").json["macs"] == pruned["macs"]
    again = cli(*more, "-c", "prune", "--output", "again").json
    assert true_macs(logitcache.load_model("again")) == again["macs"] <= pruned["macs"] / 2
    Path("data/red").rename("unused")
    cli("train", "--model", "again", "--data", "data", "--epochs", "1", "-b", "8", "--output", "two")
    assert logitcache.load_model("two")(torch.zeros(1, 3, 32, 32)).shape == (1, 2)
    with pytest.raises(logitcache.ConfigError, match=r"was pruned from a network whose conv1\.0\.weight has"):
        loading.load("run", {"stem_width": 16})


@pytest.mark.slow
def test_a_pruned_folder_is_exported(project):
    pruned = cli(*PRUNE, "--val", "val", "--epochs", "1").json
    cli("export", "--model", "run", "--output", "run.onnx")
    assert cli("eval", "--model", "run.onnx", "--data", "val").json["loss"] == pytest.approx(pruned["loss"], abs=1e-3)


def test_a_network_of_the_users_own_is_pruned_and_loaded(project):
    spec = f"py:{__name__}:factory"
    result = cli("distill", "-c", "prune", "--student", spec, *SMALL, "--output", "run").json
    scores = cli("eval", "--model", f"{spec}@run/model", "--data", "val").json
    assert scores["loss"] == pytest.approx(result["loss"], abs=1e-4)
    Path("data/red").rename("unused")
    cli(
        "train",
        "--model",
        f"{spec}@run/model",
        "--data",
        "data",
        "--epochs",
        "1",
        "--img-size",
        "32",
        "--output",
        "two",
    )
    assert true_macs(logitcache.load_model(f"{spec}@two/model")) == pytest.approx(result["macs"], abs=64)


def test_no_search_narrows_evenly(project):
    wide = {"channels": [64, 64, 128, 128], "stem_width": 64}
    distill("run", transform="prune", transform_kwargs={"macs": 0.25, "search": 0}, model_kwargs=wide, epochs=1)
    shapes = json.loads(Path("run/model/config.json").read_text())["pruned_shapes"]
    assert log_lines("run", "prune")[0]["step"] == 0
    assert max(abs(after[0] - before[0] / 2) for name, (before, after) in shapes.items() if "conv" in name) <= 8


def test_the_whole_budget_leaves_a_model_that_timm_loads(project):
    result = distill("run", transform="prune", transform_kwargs={"macs": 1}, epochs=1)
    assert true_macs(timm.create_model("local-dir:run/model", pretrained=True)) == result.macs


def test_layers_that_other_methods_read_stay_whole(project):
    distill("run", transform="prune", extra_objectives={"auxiliary": {"weight": 1, "layer": "layer3"}, "simclr": 1})
    network = logitcache.load_model("run")
    assert (network.fc.in_features, network.layer3[0].conv2.out_channels) == (16, 16)


def test_a_budget_out_of_reach_is_refused_with_the_smallest_one_that_works(project):
    said = cli(*PRUNE, "--set", "transform_kwargs.macs=0.001", status=2).stderr
    count, share = re.search(r"smallest possible budget is transform_kwargs.macs=(\d+), or (\S+) of", said).groups()
    assert not Path("run").exists()
    cli(*PRUNE, "--set", f"transform_kwargs.macs={int(count) - 1}", status=2)
    for macs in (count, share):
        assert distill(macs, transform="prune", transform_kwargs={"macs": macs}, epochs=1).macs == int(count)


@pytest.mark.slow
def test_a_run_that_is_still_searching_cannot_be_ended_early(project):
    command = [*PRUNE, "--set", "transform_kwargs.search=0.9"]
    Command(*command, "--epochs", "3", prepare=at(Optimization, "update", 6, signal.SIGINT)).wait(130)
    assert "has no model to export yet" in cli(*command, "--epochs", "1", status=2).stderr
    assert cli(*command, "--epochs", "2").json["best_epoch"] == 2


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"student": "test_vit", "model_kwargs": {}}, r"its layer blocks\.0\.attn multiplies"),
        ({"student": "test_efficientnet_gn"}, "The smallest possible.*The channels of bn1, "),
        ({"transform_kwargs": {"macs": 1e12}}, "well below the budget"),
        ({"freeze_bn": True}, "freeze_bn must be off"),
        ({"transform": ["dbb", "prune"]}, "Train with prune, then give its model to a run with dbb"),
        ({"transform": ["prune", "dbb"]}, "Train with prune, then give its model to a run with dbb"),
    ],
)
def test_refusals(project, settings, words):
    with pytest.raises(logitcache.ConfigError, match=words):
        distill("run", **{"transform": "prune", **settings})
    assert not Path("run").exists()
