"""Real kills, signals and full disks: nothing is lost, and the end is that of an undisturbed run."""

import functools
import os
import resource
import signal
import time
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from support import (
    STUDENT,
    Command,
    assert_same_cache,
    assert_same_weights,
    at,
    cli,
    flip_bit,
    kinds,
    log_lines,
    strike_os,
)

import logitcache
from logitcache.cache.writer import ShardWriter
from logitcache.data.media import modalities
from logitcache.models.teachers.ensemble import Ensemble
from logitcache.replay.render import Renderer
from logitcache.training.step.optimization import Optimization

SAVE = ["save", "--teacher", "teacher", "--data", "data", "--cache", "new", "--epochs", "5", "--topk", "2", "-b", "8"]
EVERYTHING = ["--set", "drop_path=0.2", "--set", "model_ema_decay=0.9", "--set", "model_kwargs.drop_rate=0.1"]
DISTILL = ["distill", "--student", "resnet10t", *STUDENT, "--val", "val", "--epochs", "3", *EVERYTHING]


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.slow
@pytest.mark.parametrize("call", range(1, 13))
def test_save_killed_at_each_sync(project, call):
    Command(*SAVE, prepare=functools.partial(strike_os, "fsync", call)).wait(-signal.SIGKILL)
    cli(*SAVE)
    assert_same_cache("cache", "new")
    assert cli("check", "--cache", "new").json["ok"] and not list(Path("new").glob("journals/*"))


def test_a_partial_cache_says_what_it_lacks_and_resumes_from_the_last_batch(project):
    Command(*SAVE, prepare=at(ShardWriter, "add", 14)).wait(-signal.SIGKILL)  # 2 epochs and 3 batches are done
    assert "epoch(s) 2, 3, 4" in kinds("--cache", "new")["incomplete_epoch"]
    cache = logitcache.Cache("new")
    assert cache.epochs == 2
    with pytest.raises(logitcache.CacheError, match="Epoch 2"):
        cache.records(2)
    partial = cli("distill", "--student", "resnet10t", *STUDENT, "--cache", "new", "--epochs", "3")
    assert "Using its 2 complete one(s)" in partial.stderr
    assert cli("save", "--cache", "new", "-b", "5").json["new_records"] == 3 * 37 - 24
    assert_same_cache("cache", "new")


@pytest.mark.parametrize("damage", [flip_bit, lambda path: os.truncate(path, path.stat().st_size - 9)])
def test_a_damaged_journal_costs_one_batch(project, damage):
    Command(*SAVE, prepare=at(ShardWriter, "add", 4)).wait(-signal.SIGKILL)
    damage(next(Path("new/journals").iterdir()))
    assert cli(*SAVE).json["new_records"] == 185 - 16
    assert_same_cache("cache", "new")


def test_indexing_resumes(project, monkeypatch):
    Command(*SAVE, prepare=at(Ensemble, "__call__", 1)).wait(-signal.SIGKILL)
    examined = Mock(wraps=modalities.examined)
    monkeypatch.setattr(modalities, "examined", examined)
    cli(*SAVE, "-j", "0")
    assert not examined.called
    assert_same_cache("cache", "new")
    assert not Path("new/.indexing").exists()
    cli(*SAVE, "-j", "0", "--cache", "afresh", "--epochs", "0")
    assert examined.called


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_save_interrupted(project, number):
    Command(*SAVE, "-j", "2", prepare=at(ShardWriter, "add", 7, number, group=True)).wait(130)
    assert cli(*SAVE).json["new_records"] == 185 - 45


@pytest.mark.parametrize("room", [300, 2_000, 20_000])
def test_a_full_disk(project, room):
    if room < 10_000:  # first the journal runs out of room, then the shard
        cli(*SAVE, "--epochs", "0")
    Command(*SAVE, prepare=functools.partial(limit_file_size, room)).wait(1)
    cli(*SAVE)
    assert_same_cache("cache", "new")


def test_a_dead_worker(project):
    stopped = Command(*SAVE, "-j", "2", "--set", "start_method=fork", prepare=at(Renderer, "render", 9)).wait(1)
    assert "worker process died" in stopped.stderr
    cli(*SAVE)
    assert_same_cache("cache", "new")


def test_workers_end_with_a_killed_parent(project):
    command = Command(*SAVE, "-j", "2", prepare=at(ShardWriter, "add", 3, signal.SIGSTOP))
    parent = psutil.Process(command.pid)
    command.until(lambda: parent.status() == psutil.STATUS_STOPPED)
    workers = parent.children()
    parent.kill()
    deadline = time.monotonic() + 30

    def alive(worker):
        try:
            return worker.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    while any(map(alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(workers) >= 2 and not any(map(alive, workers))


def test_two_saves_at_once(project):
    for command in [Command(*SAVE), Command(*SAVE, "-b", "3")]:
        command.wait()
    assert_same_cache("cache", "new")
    assert cli("check", "--cache", "new", "--all").json["views"] == 185


@pytest.fixture(scope="module")
def undisturbed(template, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    cli(*DISTILL, "--cache", template / "cache", "--val", template / "val", "--output", folder)
    return folder


def assert_same_end(undisturbed):
    assert_same_weights("run", undisturbed)
    for event, key in (("train", "step"), ("validation", "loss")):
        assert [line[key] for line in log_lines("run", event)] == [line[key] for line in log_lines(undisturbed, event)]


@pytest.mark.slow
def test_distill_stopped_after_every_step(project, undisturbed):
    for step, number in zip(range(1, 15), [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1] * 5):
        stop = at(Optimization, "update", 1, number, group=True)
        stopped = Command(*DISTILL, "--output", "run", "-j", step % 2, prepare=stop).wait(130)
        assert step == 1 or f"at step {step - 1}" in stopped.stderr
    cli(*DISTILL, "--output", "run")
    assert_same_end(undisturbed)


def test_a_kill_resumes_from_the_timer_and_renders_nothing_twice(project, undisturbed, monkeypatch):
    Command(*DISTILL, "--output", "run", "--set", "checkpoint_seconds=0", prepare=at(Optimization, "update", 8)).wait(
        -9
    )
    rendered, render = [], Renderer.render
    monkeypatch.setattr(
        Renderer, "render", lambda self, task, *rest: (rendered.append(len(task.slots)), render(self, task, *rest))
    )
    assert "at step 7" in cli(*DISTILL, "--output", "run").stderr
    assert sum(rendered) == 8 * 8
    assert_same_end(undisturbed)


def test_a_damaged_checkpoint_falls_back_and_says_so(project, undisturbed):
    Command(*DISTILL, "--output", "run", prepare=at(Optimization, "update", 12)).wait(-9)
    flip_bit(newest := max(Path("run/checkpoints").iterdir()))
    said = cli(*DISTILL, "--output", "run").stderr
    assert f"{newest.name} is damaged" in said and "at step 5" in said
    assert_same_end(undisturbed)
    for path in Path("run/checkpoints").iterdir():
        flip_bit(path)
    assert "Every checkpoint" in cli(*DISTILL, "--output", "run", status=1).stderr
    assert_same_weights("run", undisturbed)


def test_train_resumes_exactly_with_shared_decodes_and_growing_size(project):
    train = ["train", "--model", "resnet10t", "--data", "data", *STUDENT, "--epochs", "7", "--set", "opt=sgd"]
    train += ["--set", "views_per_decode=4", "--set", "start_size=16", "--set", "freeze_epochs=1"]
    cli(*train, "--output", "whole")
    Command(*train, "--output", "run", prepare=at(Optimization, "update", 18, signal.SIGTERM)).wait(130)
    cli(*train, "--output", "run")
    assert_same_weights("run", "whole")


def test_a_resumed_run_keeps_its_plan_and_its_optimisers_count(project):
    command = ["distill", "--student", "resnet10t", *STUDENT, "--set", "opt=lamb"]
    cli(*command, "--epochs", "5", "--output", "whole")
    Command(*command, "--epochs", "5", "--output", "run", prepare=at(Optimization, "update", 8, signal.SIGTERM)).wait(
        130
    )
    cli("save", "--epochs", "7")
    assert cli(*command, "--output", "run").json["epochs"] == 5
    assert_same_weights("run", "whole")
