"""Runs whose student changes shape on the way: the optimiser, the average, ranks, graphs and checkpoints follow."""

import signal
from pathlib import Path

import pytest
import tape
import torch
from support import STUDENT, Command, assert_same_weights, at, cli, distill, log_lines, start_ranks
from torch import nn

import logitcache
from logitcache.config.training import StepConfig
from logitcache.models import loading
from logitcache.runtime.ranks import World
from logitcache.training import methods, outcome
from logitcache.training.methods.parts.contract import Setup
from logitcache.training.step.optimization import Optimization

COMMAND = ["distill", "--student", "resnet10t", *STUDENT, "--val", "val", "--epochs", "3"]
AVERAGED = ["--set", "model_ema_decay=0.5"]
OPTIONS = {"prune": ["--set", "transform_kwargs.search=0.6"], "dyrep": []}


def checkpoints(run):
    return [torch.load(path) for path in sorted(Path(run, "checkpoints").iterdir())]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "opt"), [("prune", "adamw"), ("dyrep", "sgd")])
def test_a_run_resumes_exactly_from_every_stage(project, name, opt):
    command = [*COMMAND, "-c", name, *OPTIONS[name], *AVERAGED, "--set", f"opt={opt}"]
    cli(*command, "--output", "calm")
    # Of 15 steps, prune warms up for 5 and is cut before step 9. dyrep grows before steps 4, 7, 10 and 13.
    for steps in (4, 3, 2, 1):
        interrupt = at(Optimization, "update", steps, signal.SIGINT)
        Command(*command, "--output", "stopped", prepare=interrupt).wait(130)
    assert "at step 10" in cli(*command, "--output", "stopped").stderr
    assert_same_weights("stopped", "calm")
    for event in ("train", name):
        calm, stopped = (log_lines(run, event) for run in ("calm", "stopped"))
        assert [line["step"] for line in calm] == [line["step"] for line in stopped] != []
    assert "is complete" in cli(*command, "--output", "stopped").stderr
    assert_same_weights("stopped", "calm")


@pytest.mark.parametrize(
    ("name", "arguments", "captures"), [("prune", {"search": 0.6}, 5), ("dyrep", {"growths": 2}, 5)]
)
def test_replayed_steps_follow(project, monkeypatch, name, arguments, captures):
    settings = {"transform": name, "transform_kwargs": arguments, "epochs": 5, "model_ema_decay": 0.9, "opt": "sgd"}
    settings |= {"lr": 1e-3, "log_every": 1}
    distill("eager", graphs=False, **settings)
    tape.install(monkeypatch.setattr)
    distill("replayed", graphs=True, **settings)
    assert tape.counts["captures"] == captures and tape.counts["replays"] >= 10
    # A replayed search switches channels off where an eager one slices them, which rounds differently.
    assert_same_weights("eager", "replayed", 2e-3 if name == "prune" else 0)


def keep_final_weights():
    conclude = outcome.conclude

    def noting(student, evaluator, *others):
        torch.save(dict(student.module.named_parameters()), f"rank{evaluator.world.rank}.pt")
        return conclude(student, evaluator, *others)

    outcome.conclude = noting


@pytest.mark.parametrize(
    ("name", "sync"), [("prune", "allreduce"), ("dyrep", "allreduce"), ("dyrep", "gossip_overlap")]
)
@pytest.mark.slow
def test_two_ranks_end_with_the_same_weights(project, name, sync):
    command = [*COMMAND, "-c", name, *OPTIONS[name], "--set", f"sync={sync}", "--output", "two"]
    first, _ = (rank.wait() for rank in start_ranks(2, *command, prepare=dict.fromkeys([0, 1], keep_final_weights)))
    torch.testing.assert_close(torch.load("rank0.pt"), torch.load("rank1.pt"), atol=0, rtol=0)
    assert len(log_lines("two", name)) == (1 if name == "prune" else 4)
    assert cli("eval", "--model", "two", "--data", "val").json["loss"] == pytest.approx(first.json["loss"], abs=1e-4)


def test_old_parameters_keep_their_optimiser_state_and_new_ones_get_some(project):
    distill("run", transform="dyrep", transform_kwargs={"growths": 1}, epochs=3, freeze_epochs=1, layer_decay=0.9)
    (growth,), last = log_lines("run", "dyrep"), checkpoints("run")[-1]
    steps = {last["parameter_names"][index]: int(state["step"]) for index, state in last["optimizer"].items()}
    block = f"student.{growth['grown']}"
    assert growth["step"] == 13 and len(steps) == len(last["parameter_names"])
    assert (steps["student.fc.weight"], steps[f"{block}.square.0.weight"], steps[f"{block}.row.0.weight"]) == (
        15,
        10,
        2,
    )


@pytest.mark.parametrize("name", OPTIONS)
def test_a_module_of_the_users_own_resumes_in_its_new_shape(project, name):
    def network():
        torch.manual_seed(0)
        stem = nn.Conv2d(3, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()
        return nn.Sequential(*stem, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3))

    distill("run", network(), transform=name)
    assert distill("run", network(), transform=name, epochs=3).steps == 15
    assert len(log_lines("run", name)) == 1


@pytest.mark.parametrize("name", OPTIONS)
def test_ranks_that_go_at_their_own_pace_are_refused(name):
    setup = Setup(loading.load("test_resnet", pretrained=False), StepConfig(sync="gossip_async"), world=World(0, 2))
    with pytest.raises(logitcache.ConfigError, match="needs all ranks at the same step"):
        methods.apply_transforms([name], {}, setup)


def test_a_method_with_a_copy_of_the_student_is_refused(project):
    with pytest.raises(logitcache.ConfigError, match="moco keeps a copy of the student, whose shape dyrep changes"):
        distill("run", transform="dyrep", extra_objectives={"moco": 1})
    assert not Path("run").exists()
