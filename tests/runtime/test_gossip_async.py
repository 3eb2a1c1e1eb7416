"""Ranks that wait for no slow one, as real processes on this machine."""

import functools
import json
import os
import signal
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import STUDENT, at, cli, log_lines, on_ranks, start_ranks, strike

from logitcache.runtime import ranks
from logitcache.training.run import Run
from logitcache.training.step.optimization import Optimization
from logitcache.training.sync.pairwise import PairwiseGossip, partners

DISTILL = ["distill", "--student", "resnet10t", *STUDENT, "--val", "val", "--output", "run", "-b", "13"]
DISTILL += ["--epochs", "20", "--set", "val_every=7", "--set", "lr=0.02", "--set", "log_every=2"]
ASYNC = [*DISTILL, "--set", "sync=gossip_async"]
ENDLESS = [*ASYNC, "--epochs", "9999", "--set", "val_every=9999"]  # in which the ranks never meet by themselves
STEPS = 60


def watched(name, held_until=0, then=None):
    """In a rank's process: notes every view that it learns from, with its step.

    After the first step, which all ranks end together, it stands until they have noted `held_until` batches.
    """
    step = Run.step

    def noting(run, batch):
        with open(f"{name}-{os.getpid()}.views", "a") as notes:
            print(json.dumps([run.steps, batch.views.epochs.tolist(), batch.views.rows.tolist()]), file=notes)
        deadline = time.monotonic() + 100
        while run.steps and held_until and batches_noted(name) < held_until:
            assert time.monotonic() < deadline, "the other ranks wait for this one"
            time.sleep(0.01)
        step(run, batch)

    Run.step = noting
    if then:
        then()


def batches_noted(name):
    return sum(path.read_text().count("\n") for path in Path().glob(f"{name}-*.views"))


def seen(name):
    lines = [json.loads(line) for path in Path().glob(f"{name}-*.views") for line in path.read_text().splitlines()]
    return Counter((step, *view) for step, epochs, rows in lines for view in zip(epochs, rows))


def start(size, name, *arguments, **special):
    """`special` has the keywords of `watched` for some ranks, as rank0=..., rank1=..."""
    prepare = {rank: functools.partial(watched, name, **special.get(f"rank{rank}", {})) for rank in range(size)}
    return start_ranks(size, *arguments, prepare=prepare)


def views_alone(*arguments):
    """Those of each step in a run on one rank."""
    start(1, "alone", *DISTILL, *arguments, "--output", "alone")[0].wait()
    return seen("alone")


@pytest.mark.parametrize("size", range(2, 34))
def test_partners_are_mutual_and_join_all_ranks(size):
    reached = {0}
    for _ in range(size):
        reached |= {peer for rank in reached for peer in partners(rank, size)}
    assert reached == set(range(size))
    for rank in range(size):
        own = partners(rank, size)
        assert len(set(own)) == len(own) and all((rank + peer) % 2 and rank in partners(peer, size) for peer in own)


def gossip_alone():
    """Runs in each rank instead of a command."""
    with ranks.joined(torch.device("cpu")) as world:
        layer = torch.nn.Linear(3, 2)
        gossip = PairwiseGossip(layer, world)
        first = layer.weight.detach().clone()
        with gossip.running():
            layer.weight.data += world.rank**2
            while max(spread := world.gather(layer.weight[0, 0].item())) - min(spread) > 1e-3:
                gossip.after_step(0)  # which would never end unless the exchanges brought the ranks together
            steps = exchanges = 0
            while min(world.gather(exchanges)) < 5:
                for _ in range(world.rank + 1):  # at their own pace, and each step must count in full
                    layer.weight.data += 0.01
                    stepped = layer.weight.detach().clone()
                    gossip.after_step(steps)
                    steps += 1
                    exchanges += not torch.equal(layer.weight, stepped)
            gossip.equalize([])
        expected = sum(world.gather(world.rank**2 + 0.01 * steps)) / world.size
        torch.testing.assert_close(layer.weight.detach(), first + expected, atol=1e-4, rtol=0)
        assert len(set(world.gather(layer.weight.sum().item()))) == 1
    os._exit(0)


@pytest.mark.parametrize("size", [2, pytest.param(5, marks=pytest.mark.slow)])
def test_exchanges_bring_the_ranks_together_and_keep_their_sum(empty, size):
    for command in start_ranks(size, prepare=dict.fromkeys(range(size), gossip_alone)):
        command.wait()


@pytest.mark.slow
def test_a_slow_rank_takes_fewer_batches_and_each_is_used_once(project):
    # Twelve images for each rank: with four, BatchNorm is so noisy that the ranks' timing decides the accuracy.
    large = ["-b", "37", "--epochs", str(STEPS), "--set", "val_every=21", "--set", "views_per_decode=1"]
    usual_views = views_alone(*large)
    # Rank 1 stands in its second step until the others have done more than their share of the 21 before they meet.
    held = {"held_until": 2 + 2 * 21 + 1}
    commands = start(3, "async", *ASYNC, *large, "--set", "model_ema_decay=0.5", "-j", "1", rank1=held)
    result = [command.wait() for command in commands][0].json  # noqa: RUF015
    assert seen("async") == usual_views
    meetings = [line["batches_by_rank"] for line in log_lines("run") if "batches_by_rank" in line]
    assert list(map(sum, meetings)) == [3 * 21, 3 * 42, 3 * STEPS] and meetings[0][1] < 21
    assert [line["epoch"] for line in log_lines("run", "validation")] == [21, 42, 60]
    assert result["top1"] > 60  # chance is 33; how far above it the run ends depends on the order of the exchanges
    assert cli("eval", "--model", "run", "--data", "val").json["loss"] == pytest.approx(result["loss"], abs=1e-5)


@pytest.mark.slow
def test_a_signal_ends_with_a_whole_checkpoint_which_resumes_on_other_ranks(project):
    usual_views = views_alone()
    signalled = {"then": at(Optimization, "update", 2, signal.SIGUSR1)}
    for command in start(2, "async", *ASYNC, rank1=signalled):
        command.wait(130)
    step = torch.load(max(Path("run/checkpoints").iterdir()))["step"]
    assert step < 21 and seen("async") == Counter({view: 1 for view in usual_views if view[0] < step})
    commands = start(3, "async", *ASYNC, "--set", "checkpoint_seconds=0")
    assert f"at step {step}" in [command.wait() for command in commands][0].stderr  # noqa: RUF015
    assert seen("async") == usual_views


@pytest.mark.slow
def test_a_scheduler_that_signals_the_workers_too_loses_nothing(project):
    commands = start(2, "async", *ENDLESS, "-j", "1")
    commands[0].until(lambda: len(list(Path().glob("async-*.views"))) == 2)
    for command in commands:
        os.killpg(command.pid, signal.SIGTERM)
    for command in commands:
        command.wait(130)
    assert torch.load(max(Path("run/checkpoints").iterdir()))["step"] == 1 + max(view[0] for view in seen("async"))


def note_weights():
    """In a rank's process: keeps its weights as the last validation finds them."""
    validate = Run.validate_or_save

    def noting(run, checkpoint):
        validate(run, checkpoint)
        torch.save(run.student.module.state_dict(), f"rank{os.environ['RANK']}.pt")

    Run.validate_or_save = noting


@pytest.mark.slow
def test_the_export_is_what_every_rank_holds(project):
    for command in start_ranks(2, *ASYNC, "--epochs", "3", prepare=dict.fromkeys(range(2), note_weights)):
        command.wait()
    exported = {name: value for name, value in load_file("run/model/model.safetensors").items() if value.ndim}
    for rank in range(2):
        held = torch.load(f"rank{rank}.pt")
        assert all(torch.equal(held[name], value) for name, value in exported.items())


@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_a_killed_rank_ends_the_job(project, victim):
    commands = start_ranks(3, *ENDLESS, prepare={victim: functools.partial(strike, Optimization, "update", 4)})
    commands.pop(victim).wait(-signal.SIGKILL)
    first, _ = (command.wait(1) for command in commands)
    assert "Another rank has failed" in first.stderr


@pytest.mark.slow
def test_what_needs_all_ranks_in_step_is_refused(project):
    train = ["train", "-c", "simclr", "--model", "resnet10t", *STUDENT, "--data", "data", "--set", "sync=gossip_async"]
    assert "simclr needs all ranks at the same step" in on_ranks(2, *train, status=2).stderr
    assert "one student at a time" in on_ranks(2, *ASYNC, "--student", "resnet14t", status=2).stderr
