"""Steps that are replayed give what eager ones give, and a graph that does not is dropped."""

import gc
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import tape
import torch
from support import STUDENT, TINY, assert_same_cache, assert_same_weights, cli, distill, log_lines, start_ranks

import logitcache
from logitcache.replay.stream import ViewStream
from logitcache.runtime import graphs, memory
from logitcache.training.step.optimization import Optimization

SAVE = ["save", "--teacher", "teacher", "--data", "data", "--epochs", "5", "--topk", "2", "-b", "8"]
EVERYTHING = {
    "model_ema_decay": 0.9,
    "clip_grad": 0.5,
    "layer_decay": 0.8,
    "drop_path": 0.3,
    "drop_path_ramp": True,
    "label_weight": 0.5,
    "class_weights": "balanced",
    "grad_accum_steps": 2,
    "model_kwargs": {**TINY, "drop_rate": 0.2},
}


@pytest.fixture(autouse=True)
def taped(monkeypatch):
    tape.install(monkeypatch.setattr)


def lines_about_graphs(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if "CUDA graph" in line]


@pytest.mark.parametrize(
    ("settings", "captures"),
    [
        (EVERYTHING, 2),
        ({"opt": "sgd", "precision": "bf16", "objective": "dkd"}, 2),
        ({"extra_objectives": {"moco": {"queue": 20, "momentum": 0.8}, "auxiliary": 1}}, 2),
        ({"live": True, "transform": "dbb"}, 2),
        ({"freeze_epochs": 2}, 4),
        ({"start_size": 16}, 4),  # three sizes, and one update for all
    ],
)
def test_replayed_steps_end_with_the_weights_and_the_log_of_eager_ones(project, settings, captures):
    distill("eager", epochs=4, graphs=False, val="val", **settings)
    assert not tape.counts
    distill("replayed", epochs=4, graphs=True, val="val", **settings)
    assert tape.counts["captures"] == captures and tape.counts["replays"] >= 20
    assert_same_weights("eager", "replayed")
    for key in ("loss", "losses", "lr", "grad_norm", "agreement"):
        assert [line[key] for line in log_lines("eager")] == [line[key] for line in log_lines("replayed")]


def test_a_replayed_step_that_is_not_finite_is_skipped(project, monkeypatch):
    student = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    poison = torch.ones(())
    student.register_forward_pre_hook(lambda _, inputs: inputs[0] * poison)

    def capture(work, device):
        replay, outputs = tape.capture(work, device)

        def poisoned():
            poison.fill_(torch.nan if tape.counts["replays"] == 5 else 1)
            replay()

        return poisoned, outputs

    tape.install(monkeypatch.setattr, capture)
    distill("run", student, epochs=3, log_every=1, graphs=True)
    assert [line["skipped_steps"] for line in log_lines("run")] == [0] * 7 + [1] + [0] * 7
    assert all(tensor.isfinite().all() for tensor in student.state_dict().values())


def failing(work, device):
    work()  # as far as it gets, a failed capture may change the state
    raise RuntimeError("operation not permitted when stream is capturing\nand much more")


def dropping_operators(work, device):
    with tape.Tape() as recorded:
        outputs = work()
    del recorded.calls[len(recorded.calls) // 2 :]
    return recorded.replay, outputs


@pytest.mark.parametrize(
    ("broken", "words"), [(failing, "not permitted"), (dropping_operators, "than eager execution")]
)
def test_a_broken_capture_costs_one_line_and_changes_nothing(project, monkeypatch, capsys, broken, words):
    distill("eager", graphs=False, **EVERYTHING)
    tape.install(monkeypatch.setattr, broken)
    distill("auto", **EVERYTHING)
    (line,) = lines_about_graphs(capsys)
    assert words in line
    assert_same_weights("eager", "auto")
    said = cli(*SAVE, "--cache", "new").stderr
    assert said.count("CUDA graph") == 1 and words in said
    assert_same_cache("cache", "new")
    with pytest.raises(logitcache.LogitcacheError, match=f"graphs=true failed.*{words}"):
        distill("insisted", graphs=True)


class Counting(torch.nn.Module):
    """Its output depends on a Python value, which a graph would freeze; or on one that it reads from the device."""

    def __init__(self, reads):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.reads, self.calls = torch.nn.Linear(3, 3), reads, 0

    def forward(self, images):
        self.calls += 1
        return self.head(images.mean((2, 3))) * (images.std().item() if self.reads else 1 + self.calls % 3)


@pytest.mark.parametrize(("reads", "words"), [(True, "waits for the device"), (False, "other gradients")])
def test_a_student_that_needs_the_host_is_not_replayed(project, capsys, reads, words):
    distill("run", Counting(reads))
    (line,) = lines_about_graphs(capsys)
    assert words in line and tape.counts["replays"] <= 1


class Cramped(torch.nn.Sequential):
    """The backward pass of these calls runs out of memory, when the head has its gradients and BatchNorm has none."""

    def __init__(self, calls):
        torch.manual_seed(0)
        super().__init__(torch.nn.BatchNorm2d(3), torch.nn.Linear(3, 3))
        self.failing, self.calls = calls, 0

    def forward(self, images):
        def fail(_):
            raise torch.OutOfMemoryError("CUDA out of memory")

        features = self[0](images).mean((2, 3))
        self.calls += self.training
        if self.training and self.calls in self.failing:
            features.register_hook(fail)
        return self[1](features)


# Call 4 is the capture, call 5 the eager pass after it, and call 6 that of the proof.
@pytest.mark.parametrize("calls", [{4}, {5}, {6}, {5, 6}, {5, 7}, {5, 7, 9}])
def test_running_out_of_memory_beside_a_graph_costs_images_then_the_graph_and_no_weight(
    project, monkeypatch, capsys, calls
):
    distill("roomy", Cramped(()), graphs=False, batch_size=4)
    resident = [1, 2]
    monkeypatch.setattr(ViewStream, "can_shrink", property(lambda _: bool(resident)))
    monkeypatch.setattr(ViewStream, "shrink", lambda _: resident.pop())
    distill("tight", Cramped(calls), batch_size=4)
    assert_same_weights("roomy", "tight")
    assert len(resident) == max(2 - len(calls), 0) and len(lines_about_graphs(capsys)) == (len(calls) > 2)


def test_a_finished_run_lets_go_of_its_graphs_and_images(project, monkeypatch):
    held, batches = [], ViewStream.batches

    def capture(work, device):
        replay, outputs = tape.capture(work, device)
        held.append(weakref.ref(replay.__self__))
        return replay, outputs

    tape.install(monkeypatch.setattr, capture)
    monkeypatch.setattr(
        ViewStream, "batches", lambda self, *given: held.append(weakref.ref(self)) or batches(self, *given)
    )
    gc.disable()
    try:
        distill("run", epochs=3)
        assert len(held) >= 3 and not any(reference() for reference in held)
    finally:
        gc.enable()


def test_first_steps_that_overflow_do_not_cost_the_graphs(project, monkeypatch):
    student, scale, begin = Cramped(()), torch.ones(()), Optimization.begin
    student.register_forward_hook(lambda module, _, logits: logits * scale)

    def overflowing(optimization, step):
        scale.fill_(torch.inf if step < 5 else 1)
        begin(optimization, step)

    monkeypatch.setattr(Optimization, "begin", overflowing)
    distill("run", student, epochs=4, batch_size=4, graphs=True)
    assert tape.counts["captures"] == 2


@pytest.mark.parametrize(("settings", "words"), [({"opt": "lamb"}, "opt=lamb"), ({"transform": "sandwich"}, "widths")])
def test_settings_that_rule_a_graph_out_say_so(project, capsys, settings, words):
    distill("run", epochs=1, **settings)
    (line,) = lines_about_graphs(capsys)
    assert words in line and not tape.counts
    with pytest.raises(logitcache.ConfigError, match=words):
        distill("insisted", graphs=True, **settings)


def test_save_replays_the_teacher_and_its_top_k(project):
    result = cli(*SAVE, "--cache", "new", "--set", "graphs=true", "-c", "embeddings").json
    assert tape.counts == {"captures": 1, "replays": 16}  # each epoch ends with a short batch, which is eager
    assert_same_cache("cache", "new")
    eager = cli(*SAVE, "--cache", "eager", "--set", "graphs=false").json
    assert all(result[key] == pytest.approx(eager[key]) for key in ("teacher_top1", "retained_mass"))
    assert cli("check", "--cache", "new").json["ok"]


def break_capture():
    tape.install(capture=failing)


@pytest.mark.slow
@pytest.mark.parametrize("second", [tape.install, break_capture])
def test_two_ranks_that_replay_learn_what_one_does_even_if_one_falls_back(project, second):
    command = ["distill", "--student", "resnet10t", *STUDENT, "--epochs", "3", "--set", "opt=sgd"]
    command += ["--set", "model_kwargs.norm_layer=groupnorm1", "--set", "grad_accum_steps=2"]
    ranks = start_ranks(2, *command, "--output", "two", prepare={0: tape.install, 1: second})
    cli(*command, "--output", "one", "--set", "graphs=false")
    said = [rank.wait().stderr for rank in ranks]
    assert "CUDA graph" not in said[0] and ("rank 1: The step goes on without" in said[1]) == (second is break_capture)
    assert_same_weights("one", "two", 1e-5)


def test_a_run_resumes_with_or_without_graphs(project):
    settings = {"batch_size": 10, "sched": "none", "warmup_epochs": 1, "model_ema_decay": 0.9}
    distill("whole", epochs=4, graphs=False, **settings)
    for epochs, replayed in ((2, True), (3, False), (4, True)):
        distill("run", epochs=epochs, graphs=replayed, **settings)
    assert_same_weights("whole", "run")


def test_graphs_cannot_be_insisted_on_without_cuda(project, monkeypatch):
    monkeypatch.setattr("logitcache.runtime.graphs.can_capture", lambda device: False)
    for command in ([*SAVE, "--cache", "new"], ["distill", "--student", "resnet10t", *STUDENT]):
        assert "needs a CUDA device" in cli(*command, "--set", "graphs=true", status=2).stderr
    assert not Path("new").exists() and not Path("runs").exists()


def test_ramps_and_growing_sizes_do_not_compile_at_every_step(project, monkeypatch):
    compiled, compile_ = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f: compile_(f, backend=lambda graph, _: compiled.append(graph) or graph)
    )
    torch.compiler.reset()
    settings = {"drop_path": 0.3, "drop_path_ramp": True, "start_size": 16, "extra_objectives": {"auxiliary": 1}}
    distill("run", epochs=4, compile=True, graphs=False, **settings)
    assert 1 <= len(compiled) <= 3


def test_a_student_that_lacks_memory_frees_the_graphs_of_the_others(project, capsys):
    first, second = (graphs.Graphs("auto", torch.device("cpu"), name) for name in ("first", "second"))
    room = graphs.ImagesThenGraphs(SimpleNamespace(can_shrink=False))
    doubling = graphs.Graphed(first, room)
    for _ in range(6):
        doubling(lambda given: {"twice": 2 * given[0]}, [torch.ones(3)])

    def needs_the_room():
        if first.enabled:
            raise torch.OutOfMemoryError
        return "done"

    assert memory.with_room(needs_the_room, room, "") == "done" and second.enabled
    assert "first goes on without" in capsys.readouterr().err


@pytest.mark.parametrize("where", ["Snapshot", "_agree"])
def test_a_proof_with_no_memory_costs_the_graph_and_not_the_run(project, monkeypatch, capsys, where):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    distill("eager", graphs=False, epochs=3)
    monkeypatch.setattr(graphs, where, fail)
    distill("tight", epochs=3)
    assert_same_weights("eager", "tight")
    assert len(lines_about_graphs(capsys)) == 1


def test_a_graph_that_is_much_slower_is_dropped(project, monkeypatch, capsys):
    def timed(work, device):
        return work(), 60 if tape.counts["replays"] else 1

    monkeypatch.setattr(graphs, "_timed", timed)
    distill("run", epochs=3)
    (line,) = lines_about_graphs(capsys)
    assert "slower" in line and tape.counts["replays"] == 1
