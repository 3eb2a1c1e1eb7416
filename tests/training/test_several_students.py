"""Several students in one pass end as each would alone."""

import json
import signal
from pathlib import Path

import pytest
import timm
import torch
from support import TINY, Command, assert_same_weights, at, cli, distill, everything_in, log_lines, on_ranks

import logitcache
from logitcache.replay.decoded import ImageReader
from logitcache.training.run import Run

A, B, C = "resnet10t", "resnet14t", "resnet18"
SMALL = ["--set", f"model_kwargs={json.dumps(TINY)}", "-b", "8", "--epochs", "2", "--val", "val", "-j", "0"]


def command(output, *students, more=()):
    """Each student is a name and a size."""
    flags = [word for name, size in students for word in ("--student", name, "--img-size", size)]
    return ["distill", *flags, *SMALL, "--output", output, *more]


def losses(folder):
    return [line["loss"] for line in log_lines(folder)]


def assert_as_alone(folder, student, more=()):
    alone = f"alone-{Path(folder).name}"
    result = cli(*command(alone, student, more=more)).json
    assert_same_weights(folder, alone)
    return result


@pytest.mark.parametrize(
    "settings",
    [
        ["drop_path=0.2", "model_ema_decay=0.9", "start_size=16"],
        ["live=true", "extra_objectives={simclr: 1}"],
    ],
)
def test_each_ends_as_it_would_alone(project, settings):
    more = [word for setting in settings for word in ("--set", setting)]
    more += ["-j", "2"] if "start_size=16" in settings else []
    students = {"resnet10t": (A, 32), "resnet14t": (B, 32), "resnet10t-48px": (A, 48)}
    together = cli(*command("all", *students.values(), more=more))
    assert together.json["ok"] and "[resnet14t] epoch 2/2" in together.stderr
    for (name, student), run in zip(students.items(), together.json["runs"], strict=True):
        alone = assert_as_alone(f"all/{name}", student, more)
        assert losses(f"all/{name}") == losses(f"alone-{name}")
        assert run["model"] == f"all/{name}/model" and (run["top1"], run["macs"]) == (alone["top1"], alone["macs"])


def test_images_are_decoded_once_for_all(project, monkeypatch):
    read, counts = ImageReader.read, []
    monkeypatch.setattr(ImageReader, "read", lambda self, refs: counts.append(len(refs.positions)) or read(self, refs))
    settings = {"model_kwargs": TINY, "workers": 0, "decoded_mb": 0}
    distill("one", **settings)
    alone = sum(counts)
    counts.clear()
    distill("three", [A, B, C], **settings)
    assert sum(counts) == alone > 0


def test_all_resume_and_one_is_added(project):
    Command(*command("all", (A, 32), (B, 32)), prepare=at(Run, "step", 13, signal.SIGINT)).wait(130)
    again = cli(*command("all", (C, 32), (A, 32), (B, 32)))
    assert "Resuming all/resnet14t at step 7" in again.stderr and "passes" not in again.stderr
    for name in (A, B, C):
        assert_as_alone(f"all/{name}", (name, 32))
    before = everything_in("all/resnet10t/checkpoints")
    cli(*command("all", (A, 32), (B, 48)), status=2)
    cli(*command("all", (A, 32), (A, 48)))
    assert everything_in("all/resnet10t/checkpoints") == before and Path("all/resnet10t-48px/model").is_dir()


def test_runs_that_began_with_other_batches_keep_them(project):
    for name, size in ((A, 8), (B, 4)):
        distill(f"all/{name}", name, model_kwargs=TINY, batch_size=size, epochs=1)
    result = distill("all", [A, B, C], model_kwargs=TINY, batch_size=None)
    assert [run.steps for run in result.runs] == [10, 20, 10]


class Explodes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = timm.create_model(A, num_classes=3, **TINY)

    def forward(self, images):
        return self.body(images) * (float("inf") if self.training else 1)


def test_one_that_diverges_does_not_stop_the_others(project):
    result = cli(*command("alone", (A, 32))).json
    students = ["--student", "py:training.test_several_students:explodes", "--student", A, "--img-size", "32"]
    together = cli("distill", *students, *SMALL, "--output", "all", status=1)
    failed, finished = together.json["runs"]
    assert not together.json["ok"] and failed["model"] is None and "diverged" in failed["error"]
    assert not Path(failed["folder"], "model").exists() and finished["top1"] == result["top1"]
    assert_same_weights("all/resnet10t", "alone")


def explodes(**_):
    return Explodes()


def test_a_refused_student_leaves_nothing_of_the_others(project):
    before = everything_in(project)
    assert "no_such_net" in cli(*command("all", (A, 32), ("no_such_net", 32)), status=2).stderr
    assert "given twice" in cli(*command("all", (A, 32), (A, 32)), status=2).stderr
    assert "once for each" in cli(*command("all", (A, 32), (B, 32)), "--student", C, status=2).stderr
    assert everything_in(project) == before


def test_a_folder_holds_one_run_or_several(project):
    distill("one", epochs=1)
    with pytest.raises(logitcache.ConfigError, match="move it to a subfolder"):
        distill("one", [A, B], model_kwargs=TINY)


def test_without_an_output_each_has_its_usual_folder(project):
    result = distill(None, [A, B], model_kwargs=TINY, epochs=1)
    assert [run.model for run in result.runs] == [f"runs/distill-{name}/model" for name in (A, B)]


@pytest.mark.slow
def test_on_two_ranks(project):
    on_ranks(2, *command("all", (A, 32), (B, 48)))
    on_ranks(2, *command("alone", (B, 48)))
    assert_same_weights("all/resnet14t", "alone")
