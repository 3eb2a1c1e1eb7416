"""Each method's preset resumes exactly, and learns the same on two ranks as on one."""

import signal
from pathlib import Path

import pytest
from support import STUDENT, Command, assert_same_weights, at, cli, make_transformer, on_ranks

from logitcache.training.step.optimization import Optimization

DISTILL = ["distill", "--student", "resnet10t", *STUDENT]
TRAIN = ["train", "--model", "resnet10t", *STUDENT, "--data", "data"]
COMMANDS = {
    "embeddings": [*DISTILL, "--cache", "new"],
    "contrastive": [*DISTILL, "--cache", "new", "--set", "extra_objectives.contrastive.queue=20"],
    "moco": [*TRAIN, "--set", "extra_objectives.moco={queue: 20, momentum: 0.8}"],
    "simclr": TRAIN,
    "relation": ["distill", "--student", "small", "--live", "--cache", "new"],
    "auxiliary": DISTILL,
    "sandwich": DISTILL,
    "dbb": DISTILL,
}


@pytest.fixture(params=list(COMMANDS))
def command(request, project):
    if request.param == "relation":
        make_transformer("teacher", 24), make_transformer("small", 16)
    if "new" in COMMANDS[request.param]:
        saving = ["save", "-c", "embeddings", "--teacher", "teacher", "--data", "data", "--cache", "new"]
        cli(*saving, "--epochs", "2", "--set", "trust_teacher=true")  # its head may be random
    return [*COMMANDS[request.param], "-c", request.param, "--val", "val", "--epochs", "2", "-b", "9"]


@pytest.mark.slow
def test_a_killed_run_resumes_exactly(command):
    Command(
        *command, "--output", "killed", "--set", "checkpoint_seconds=0", prepare=at(Optimization, "update", 4)
    ).wait(-signal.SIGKILL)
    assert "Resuming" in cli(*command, "--output", "killed").stderr
    cli(*command, "--output", "calm")
    assert_same_weights("killed", "calm")


@pytest.mark.slow
def test_two_ranks_match_one(command):
    if "dbb" in command:  # its BatchNorm sees other batches
        assert on_ranks(2, *command, "--output", "two").json["loss"] == pytest.approx(
            cli("eval", "--model", "two", "--data", "val").json["loss"], abs=1e-4
        )
        return
    command += ["--set", "opt=sgd", *["--set", "model_kwargs.norm_layer=groupnorm1"] * ("relation" not in command)]
    one, two = cli(*command, "--output", "one").json, on_ranks(2, *command, "--output", "two").json
    assert_same_weights("one", "two", 1e-4)
    assert two["loss"] == pytest.approx(one["loss"], abs=1e-2) and all(Path(s["model"]).is_dir() for s in two["shapes"])
