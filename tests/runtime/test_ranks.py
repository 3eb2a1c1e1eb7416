"""Several ranks and several independent jobs, as real processes on this machine."""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import (
    STUDENT,
    Command,
    assert_same_cache,
    assert_same_weights,
    at,
    cli,
    flip_bit,
    free_port,
    log_lines,
    on_ranks,
    start_ranks,
)

from logitcache.runtime import processes, ranks
from logitcache.training.step.optimization import Optimization
from logitcache.training.sync.push_sum import Gossip

SAVE = ["save", "--teacher", "teacher", "--data", "data", "--epochs", "5", "--topk", "2"]
DISTILL = ["distill", "--student", "resnet10t", *STUDENT, "--val", "val", "--epochs", "3", "-b", "9"]
PLAIN = [*DISTILL, "--set", "model_kwargs.norm_layer=groupnorm1", "--set", "opt=sgd", "--set", "label_weight=0.5"]


def test_ranks_write_the_same_cache_and_check_it(project):
    saved = on_ranks(2, *SAVE, "--cache", "new").json
    assert (saved["records"], saved["new_records"]) == (185, 185)
    assert_same_cache("cache", "new")
    alone, together = cli("check", "--all").json, on_ranks(3, "check", "--all", "-b", "8").json
    assert together["views"] == 185 and together["error"] == pytest.approx(alone["error"], rel=0.01)
    flip_bit(sorted(Path("cache/shards").iterdir())[1])
    assert [problem["kind"] for problem in on_ranks(2, "check", status=3).json["problems"]] == ["damaged_shard"]


def test_parts_from_separate_disks_merge_by_copying(project):
    for part in (2, 0, 1):
        assert cli(*SAVE, "--cache", f"part{part}", "--part", f"{part}/3").json["new_records"] == (74, 74, 37)[part]
        shutil.copytree(f"part{part}", "new", dirs_exist_ok=True)
    assert_same_cache("cache", "new")
    assert cli("check", "--cache", "new").json["ok"]


def test_a_save_resumes_under_another_split(project):
    for command in [Command(*SAVE, "--cache", "new", "--part", f"{part}/4") for part in (3, 1)]:
        command.wait()
    assert on_ranks(2, *SAVE, "--cache", "new").json["new_records"] == 111
    assert_same_cache("cache", "new")


def test_two_ranks_learn_what_one_does(project):
    alone = cli(*PLAIN, "--output", "one").json
    together = on_ranks(2, *PLAIN, "--output", "two", "--set", "grad_accum_steps=2").json
    assert_same_weights("one", "two", 1e-5)
    assert together["loss"] == pytest.approx(alone["loss"], abs=1e-5) and together["recall"] == alone["recall"]
    for key in ("loss", "teacher_acc", "grad_norm"):
        assert [line[key] for line in log_lines("two")] == pytest.approx(
            [line[key] for line in log_lines("one")], rel=1e-3
        )


def test_a_failing_rank_stops_the_others_and_the_run_resumes_on_other_ranks(project):
    cli(*PLAIN, "--output", "one")
    survivor, victim = start_ranks(2, *PLAIN, "--output", "run", prepare={1: at(Optimization, "update", 8)})
    victim.wait(-signal.SIGKILL)
    assert "Another rank has failed" in survivor.wait(1).stderr
    stopped = start_ranks(3, *PLAIN, "--output", "run", prepare={2: at(Optimization, "update", 3, signal.SIGUSR1)})
    assert "at step 5" in [command.wait(130) for command in stopped][0].stderr  # noqa: RUF015
    assert "at step 8" in cli(*PLAIN, "--output", "run").stderr
    assert_same_weights("one", "run", 1e-5)


def test_each_validation_image_counts_once(project):
    command = ["eval", "--model", "teacher", "--data", "data", "--predictions"]
    alone, together = cli(*command, "one.csv").json, on_ranks(3, *command, "three.csv").json
    assert together["images"] == 37 and together["loss"] == pytest.approx(alone["loss"], abs=1e-6)
    assert Path("one.csv").read_text() == Path("three.csv").read_text()


def test_train_with_batchnorm_and_a_frozen_start_on_two_ranks(project):
    command = ["train", "--model", "teacher", "--data", "data", "--val", "val", "--epochs", "2", "--output", "run"]
    result = on_ranks(2, *command, "--set", "freeze_epochs=1", "--set", "model_ema_decay=0.9").json
    assert cli("eval", "--model", "run", "--data", "val").json["loss"] == pytest.approx(result["loss"], abs=1e-5)


def gossip_alone(overlap):
    """Runs in each rank instead of a command."""
    with ranks.joined(torch.device("cpu")) as world:
        layer = torch.nn.Linear(3, 2)
        gossip = Gossip(layer, world, overlap)
        layer.weight.data += world.rank**2
        mean, gaps = world.sum(layer.weight.detach()) / world.size, []
        for step in range(24):
            gossip.after_step(step)
            gaps.append(abs(layer.weight[0, 0].item() - mean[0, 0]))
        gossip.equalize([])
        assert abs(layer.weight.detach().numpy() - mean).max() < 1e-4 and gaps[-1] < 1e-2
        assert max(world.gather(gaps[0])) > 0.1 or (world.size, overlap) == (2, False)
        assert len(set(world.gather(layer.weight.sum().item()))) == 1 and gossip.weight.item() == pytest.approx(1)
        settled = layer.bias[0].item()
        for step in range(10):
            layer.bias.data += world.rank
            gossip.after_step(step)
        gossip.equalize([])
        assert layer.bias[0].item() - settled == pytest.approx(10 * (world.size - 1) / 2, abs=1e-3)
    os._exit(0)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_gossip_conserves_its_sums_and_converges(empty, size, overlap):
    for command in start_ranks(size, prepare=dict.fromkeys(range(size), functools.partial(gossip_alone, overlap))):
        command.wait()


@pytest.mark.slow
@pytest.mark.parametrize("sync", ["gossip", "gossip_overlap"])
def test_gossip_learns_and_exports_the_average(project, sync):
    options = [
        "--epochs",
        "20",
        "-b",
        "16",
        "--set",
        "val_every=10",
        "--set",
        "lr=0.02",
        "--set",
        f"sync={sync}",
        "--output",
        "run",
    ]
    result = on_ranks(2, *DISTILL, *options).json
    assert result["top1"] > 80
    assert cli("eval", "--model", "run", "--data", "val").json["loss"] == pytest.approx(result["loss"], abs=1e-5)


KILLED_ONCE = """
import os, signal
from logitcache.cli import main
from logitcache.training.step.optimization import Optimization

def begin(self, step, begin=Optimization.begin):
    if step == 7 and os.environ["RANK"] == "1" and not os.path.exists("killed"):
        open("killed", "w")
        os.kill(os.getpid(), signal.SIGKILL)
    return begin(self, step)

Optimization.begin = begin
main()
"""


def torchrun(*arguments):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr",
        "127.0.0.1",
        *arguments,
        "--json",
        "--device",
        "cpu",
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_torchrun_restarts_after_a_rank_is_killed(project):
    cli(*PLAIN, "--output", "one")
    Path("killed_once.py").write_text(KILLED_ONCE)
    agent = torchrun(
        "--master-port",
        free_port(),
        "--nproc-per-node",
        "2",
        "--max-restarts",
        "1",
        "killed_once.py",
        *PLAIN,
        "--output",
        "run",
    )
    _, said = agent.communicate(timeout=200)
    assert agent.returncode == 0 and Path("killed").exists() and "Resuming" in said, said
    assert_same_weights("one", "run", 1e-5)


@pytest.mark.slow
def test_two_torchrun_agents_are_two_nodes(project):
    port = free_port()
    options = ["--master-port", port, "--nnodes", "2", "--node-rank"]
    agents = [torchrun(*options, str(node), "-m", "logitcache", *PLAIN, "--output", "run") for node in (0, 1)]
    alone = cli(*PLAIN, "--output", "one").json
    (first, said), (second, _) = (agent.communicate(timeout=200) for agent in agents)
    assert [agent.returncode for agent in agents] == [0, 0] and not second, said
    assert json.loads(first)["loss"] == pytest.approx(alone["loss"], abs=1e-5)


@pytest.mark.slow
def test_two_agents_that_count_their_restarts_differently_go_on(project):
    """The agent whose rank died counts a restart. The other one restarts for the new membership, and counts none."""
    cli(*PLAIN, "--output", "one")
    Path("killed_once.py").write_text(KILLED_ONCE)
    options = ["--nnodes", "2", "--max-restarts", "3", "--local-addr", "127.0.0.1", "--rdzv-backend", "c10d"]
    options += ["--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--rdzv-id", "job"]
    agents = [torchrun(*options, "killed_once.py", *PLAIN, "--output", "run") for _ in range(2)]
    try:
        said = "".join(agent.communicate(timeout=400)[1] for agent in agents)
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0, 0] and Path("killed").exists() and "Resuming" in said, said
    assert_same_weights("one", "run", 1e-5)


def test_ranks_meet_in_a_store_that_dead_ones_have_used_whatever_their_restart_counts(project):
    port = free_port()
    store = torch.distributed.TCPStore("127.0.0.1", int(port), is_master=True, wait_for_workers=False)
    agent = {"TORCHELASTIC_USE_AGENT_STORE": "True", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    for counts in ("00", "10", "10"):
        both = [
            Command("check", "--no-teacher", RANK=str(rank), TORCHELASTIC_RESTART_COUNT=count, **agent)
            for rank, count in enumerate(counts)
        ]
        assert both[0].wait().json["ok"] and not both[1].wait().stdout
    assert store.num_keys() > 2


def test_slurm_variables(project, monkeypatch):
    step = {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "MASTER_PORT": free_port(),
    }
    tasks = [Command(*SAVE, "--cache", "new", SLURM_PROCID=str(n), SLURM_LOCALID="0", **step) for n in (0, 1)]
    assert [task.wait().json and task.json["new_records"] for task in tasks] == [185, None]
    monkeypatch.setattr(os, "environ", {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"})  # a batch script, outside srun
    processes.adopt_slurm()
    assert "RANK" not in os.environ
