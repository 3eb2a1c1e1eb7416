"""Limits of containers and jobs, and workers that cannot start."""

import subprocess
import sys

import pytest

from logitcache.runtime import processes


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/job/step", {"job/memory.max": "5000", "job/step/memory.max": "max", "job/cpu.max": "50000 100000"}),
        ("0::/", {"memory.max": "5000", "cpu.max": "100000 100000"}),
        (
            "4:memory:/job/step\n3:cpu,cpuacct:/job",
            {
                "memory/job/memory.limit_in_bytes": "5000",
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
                "cpu/job/cpu.cfs_quota_us": "100000",
                "cpu/job/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_the_tightest_control_group_limits_memory_and_cores(tmp_path, monkeypatch, own, files):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(processes, "GROUPS", tmp_path)
    monkeypatch.setattr(processes, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert (processes.spare_memory(), processes.cores()) == (5000, 1)


def test_a_script_with_no_guard_is_told_so(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "from logitcache.runtime.processes import pool\n"
        "with pool(1, 'spawn') as workers:\n"
        "    workers.submit(abs, -1).result()\n"
    )
    last = subprocess.run([sys.executable, script], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "unguarded.py" in last and "__main__" in last
