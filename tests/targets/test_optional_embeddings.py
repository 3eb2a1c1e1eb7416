"""A student learns from embeddings where it can, and the defaults work with every teacher and student all the same."""

from pathlib import Path

import pytest
import torch
from support import STUDENT, cli, distill, log_lines

import logitcache
from logitcache.cache.manifest import Manifest

SAVE = ["save", "--data", "data", "--cache", "new", "--teacher", "teacher"]
DISTILL = ["distill", "--student", "resnet10t", *STUDENT]
DISTILL += ["--epochs", "1", "--output", "run"]


@pytest.mark.parametrize("more, stored", [([], "fp16"), (["--teacher", "teacher"], None)], ids=["one", "ensemble"])
@pytest.mark.parametrize("live", [False, True])
def test_embeddings_are_used_if_the_teacher_gives_them(project, more, stored, live):
    if live:
        cli(*DISTILL, "--live", "--data", "data", "--teacher", "teacher", *more)
    else:
        for epochs in (1, 2):
            cli(*SAVE, *more, "--epochs", epochs)
        assert Manifest.read(Path("new")).embeddings == stored
        cli(*DISTILL, "--cache", "new")
    assert ("embeddings" in log_lines("run")[0]["losses"]) == bool(stored)


def test_a_student_that_hides_its_features_learns_from_the_logits(project):
    logitcache.save(logitcache.SaveConfig(teacher="teacher", data="data", cache="new", epochs=1, embeddings="auto"))
    student = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 32), torch.nn.Flatten())
    with pytest.raises(logitcache.ConfigError):
        distill("run", student, cache="new", extra_objectives={"embeddings": 1})
    distill("run", student, cache="new", extra_objectives={"embeddings": {"optional": True}})
    assert list(log_lines("run")[0]["losses"]) == ["kl"]


def test_a_wrong_argument_of_an_optional_objective_is_refused(project):
    with pytest.raises(logitcache.ConfigError, match="lose"):
        distill("run", extra_objectives={"embeddings": {"optional": True, "lose": "mse"}})
