"""Ordinary accidents around a run: none ends with a wrong model, and a refused command changes nothing."""

import logging
import random
import re
import shutil
import signal
from pathlib import Path

import cv2
import pytest
import timm
import torch
from support import (
    STUDENT,
    TINY,
    Command,
    assert_same_weights,
    at,
    cli,
    distill,
    everything_in,
    log_lines,
    make_images,
)
from torch import nn

import logitcache
from logitcache.config.training import OptimizerConfig
from logitcache.training.step import optimizer_defaults
from logitcache.training.step.optimization import Optimization

DISTILL = ["distill", "--student", "resnet10t", *STUDENT, "--output", "run"]


def small_network(activation, hidden=8):
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, hidden), activation, nn.Linear(hidden, 3))


@pytest.mark.parametrize("val", [None, "val"])
@pytest.mark.parametrize(
    "settings",
    [
        {"lr": 1e4, "epochs": 6},
        {"lr": 1e30, "epochs": 1},
        {"lr": 1e5, "epochs": 1, "student": nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))},
    ],
)
def test_a_diverged_run_exports_nothing(project, settings, val):
    for _ in range(2):  # and running it again does not make it complete
        with pytest.raises(logitcache.LogitcacheError, match=r"diverged.*Lower the learning rate"):
            distill("run", opt="sgd", val=val, **settings)
        assert not Path("run/model").exists()


def test_a_finished_model_outlives_a_longer_run_that_diverges(project):
    distill("run", student := small_network(nn.ReLU()), epochs=1)
    before = everything_in("run/model")
    student.register_forward_hook(lambda module, _, logits: logits * torch.nan if module.training else logits)
    with pytest.raises(logitcache.LogitcacheError, match="diverged"):
        distill("run", student, epochs=2)
    assert everything_in("run/model") == before


def test_a_finished_model_with_no_checkpoint_is_not_overwritten(project):
    cli(*DISTILL, "--epochs", "1")
    shutil.rmtree("run/checkpoints")
    before = everything_in(".")
    assert "would overwrite" in cli(*DISTILL, "--epochs", "1", status=2).stderr
    assert everything_in(".") == before


@pytest.mark.parametrize(
    ("other", "words"),
    [(small_network(nn.Tanh()), "computes something else"), (small_network(nn.ReLU(), 9), "other layers")],
)
def test_another_module_of_the_same_class_does_not_get_the_first_ones_result(project, other, words):
    distill("run", small_network(nn.ReLU()))
    before = {name: tensor.clone() for name, tensor in other.state_dict().items()}
    with pytest.raises(logitcache.ConfigError, match=words):
        distill("run", other)
    torch.testing.assert_close(other.state_dict(), before)


def test_the_same_module_with_new_random_weights_resumes_and_says_so(project, capsys):
    first = distill("run", student := small_network(nn.ReLU()), val="val")
    assert distill("run", student, val="val").loss == first.loss and "other weights" not in capsys.readouterr().err
    assert distill("run", small_network(nn.ReLU()), val="val").loss == first.loss
    assert "other weights" in capsys.readouterr().err


def test_train_does_not_resume_a_run_of_distill(project):
    cli(*DISTILL, "--epochs", "1", "--set", "label_weight=1")
    train = ["train", "--model", "resnet10t", *STUDENT, "--data", "data", "--output", "run"]
    before = everything_in(".")
    assert "command: was distill, now train" in cli(*train, status=2).stderr
    assert everything_in(".") == before


@pytest.mark.parametrize(
    "command",
    [
        ["train", "--model", "resnet10t", "--data", "data", "--set", "opt=adamx"],
        ["distill", "--student", "resnet10t", "--live", "--teacher", "teacher", "--data", "data", "-b", "1"],
        ["distill", "--student", "resnet10t", "--cache", "nowhere", "--output", "deep/down/run"],
    ],
)
def test_a_refused_first_start_leaves_nothing(project, command):
    before = everything_in(".")
    cli(*command, "--img-size", "32", "--no-pretrained", status=2)
    assert everything_in(".") == before


def test_a_second_run_in_the_folder_is_refused_and_a_killed_one_blocks_nothing(project, monkeypatch):
    monkeypatch.setattr("logitcache.training.output.lock.PATIENCE_SECONDS", 0.2)
    first = Command(*DISTILL, "-j", "1", prepare=at(Optimization, "update", 7, signal.SIGSTOP))
    first.until(lambda: any(Path("run/checkpoints").glob("*.pt")))
    assert "Another run is at work in run" in cli(*DISTILL, status=2).stderr
    first.process.kill()
    first.wait(-signal.SIGKILL)
    monkeypatch.setattr("logitcache.training.output.lock.PATIENCE_SECONDS", 30)
    assert "Resuming" in cli(*DISTILL).stderr


@pytest.mark.parametrize("validation", [["--val", "val"], ["--val-fraction", "0.3"]])
def test_a_run_resumes_after_an_append_as_if_nothing_had_happened(project, validation):
    command = [*DISTILL, *validation, "--epochs", "3"]
    cli(*command, "--output", "whole")
    Command(*command, prepare=at(Optimization, "update", 6, signal.SIGTERM)).wait(130)
    make_images("data", 12, seed=3), make_images("val", 3, seed=4)
    cli("save", "--append")
    said = cli(*command).stderr
    assert "without the 12 image(s) appended" in said and "not in the cache" not in said
    assert_same_weights("whole", "run")
    assert [line["loss"] for line in log_lines("run", "validation")] == [
        line["loss"] for line in log_lines("whole", "validation")
    ]


def test_a_live_run_goes_on_without_deleted_photos_only_when_told(project):
    command = [*DISTILL, "--live", "--teacher", "teacher", "--data", "data", "--val", "val"]
    cli(*command, "--epochs", "1")
    next(Path("data/red").iterdir()).unlink(), next(Path("val/red").iterdir()).unlink()
    assert "--skip-changed" in cli(*command, "--epochs", "2", status=3).stderr
    result = cli(*command, "--epochs", "2", "--skip-changed")
    assert result.json["epochs"] == 2 and "Validation images have gone" in result.stderr


@pytest.mark.parametrize(
    ("name", "decay"),
    [("adamw", 0.05), ("lamb", 0.05), ("lion", 0.05), ("nadamw", 0.05), ("sgd", 1e-4), ("lars", 1e-4)]
    + [(name, 1e-4) for name in ("adam", "rmsproptf", "rmsprop", "adagrad", "adamax", "nadam")],
)
def test_the_default_weight_decay_suits_the_optimiser(name, decay):
    assert optimizer_defaults.weight_decay(OptimizerConfig(opt=name)) == decay


def test_a_resumed_run_keeps_the_weight_decay_that_it_started_with(project, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(optimizer_defaults, "L2_DECAY", 0.05)
        distill("run", opt="adam", epochs=1)
    distill("run", opt="adam", epochs=2)
    assert "weight_decay: 0.05" in Path("run/config.yaml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", [*timm.optim.list_optimizers(), "lookahead_adam"])
def test_every_optimiser_resumes_exactly_or_is_refused_up_front(project, monkeypatch, name):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # Kron would spend minutes compiling

    def run(output, epochs):
        torch.manual_seed(0)
        student = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 3))
        # An epoch is one whole window, and the rate does not depend on the epochs, so a longer run begins alike.
        alike = {"batch_size": 10, "sched": "none", "warmup_epochs": 1}
        distill(output, student, opt=name, epochs=epochs, img_size=8, lr=1e-3, **alike)

    try:
        run("whole", 3)
    except logitcache.ConfigError as error:
        assert f"opt={name}" in str(error) and not Path("whole").exists()
        assert name not in ("adamw", "adam", "sgd", "lamb", "lion", "adan", "rmsproptf", "nadamw", "muon")
        return
    run("run", 1), run("run", 3)
    assert_same_weights("whole", "run")


def test_a_students_own_module_keeps_its_layers(project):
    student = nn.Sequential(nn.Conv2d(3, 3, 1, 2), timm.layers.DropPath(0.2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    before = repr(student)
    distill("run", student, drop_path_ramp=True)
    assert repr(student) == before and student[0](torch.zeros(1, 3, 8, 8)).shape[-1] == 4


def test_stages_put_back_the_settings_of_the_process(project):
    def settings():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
        return torch.get_num_threads(), cv2.getNumThreads(), torch.get_rng_state().tolist(), random.getstate(), handlers

    cv2.setNumThreads(3)
    before = settings()
    distill("run", threads=2, epochs=1)
    logitcache.train(logitcache.TrainConfig(model="resnet10t", data="val", model_kwargs=TINY, img_size=32, epochs=1))
    logitcache.save(logitcache.SaveConfig(epochs=6, threads=2))
    logitcache.check(logitcache.CheckConfig(threads=2))
    logitcache.evaluate(logitcache.EvalConfig(model="run", data="val", threads=2))
    logitcache.predict(logitcache.PredictConfig(model="run", data="val", threads=2))
    logitcache.plan(logitcache.PlanConfig(teacher="teacher", data="val", student="test_resnet", threads=2))
    logitcache.inspect(logitcache.InspectConfig(html="report.html"))
    with pytest.raises(logitcache.ConfigError):
        distill("refused", threads=2, opt="adamx")
    assert settings() == before


def test_a_program_can_silence_or_redirect_the_messages(project, capsys, monkeypatch):
    logger, records = logging.getLogger("logitcache"), []
    handler = logging.Handler()
    handler.emit = records.append
    monkeypatch.setattr(logger, "handlers", [handler])
    distill("run", epochs=1, relative_lr=None, resident_mb=1)
    assert not capsys.readouterr().err
    assert {record.levelname for record in records} == {"INFO", "WARNING"}


@pytest.mark.parametrize(
    "settings",
    [
        {"lr": 0.01, "lr_base": 0.1},
        {"momentum": 0.5, "smoothing": 0.2, "start_size": 64, "drop_path_ramp": True},
        {"eval_metric": "loss", "teacher_mean": [0.5] * 3, "sync": "gossip", "resident_mb": 5},
        {"objective": "hard", "temperature": 3},
    ],
)
def test_keys_that_can_have_no_effect_are_named(project, capsys, settings):
    distill("run", epochs=1, **settings)
    named = ", ".join(re.findall(r"ignores (.*?):", capsys.readouterr().err)).split(", ")
    assert set(named) == set(settings) - {"lr", "objective"}
    assert "ignores" not in cli(*DISTILL, "--output", "plain", "--epochs", "1").stderr
    assert "ignores" not in cli("distill", "-c", "plain/config.yaml").stderr


def test_of_a_repeated_flag_the_last_wins_with_a_warning(project):
    result = cli(
        *DISTILL, "--epochs", "3", "--epochs", "1", "--set", "lr=1", "--set", "lr=0.01", "--set", "batch_size=4"
    )
    assert (result.json["steps"], max(line["lr"] for line in log_lines("run")) <= 0.01) == (5, True)
    for words in ("--epochs is given 2 times. The last wins: 1", "--set lr=0.01 wins", "--batch-size wins"):
        assert words in result.stderr
    assert "replaces the transform sandwich" in cli("distill", "-c", "sandwich", "-c", "dbb", status=2).stderr
    assert "changes nothing for `check`" in cli("check", "-c", "dbb", "--no-teacher").stderr


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"objective": "moco"}, "goes in `extra_objectives`"),
        ({"extra_objectives": {"dbb": 1}}, "goes in `transform`"),
        ({"transform": ["dbb", "sandwich"], "transform_kwargs": {"widhts": [1]}}, "Did you mean 'widths'"),
    ],
)
def test_a_misplaced_method_or_key_is_shown_its_place(project, settings, words):
    with pytest.raises(logitcache.ConfigError, match=words):
        distill("run", **settings)
