"""Shared memory leans on a private part of `multiprocessing`. These tests notice if that part changes."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from logitcache.runtime import processes
from logitcache.runtime.shared_memory import SharedBytes

pytestmark = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mappings")


def test_a_spawned_worker_writes_what_the_parent_reads():
    block = SharedBytes(1000)
    block.array[:] = 0
    with processes.pool(1, "spawn", exec, ("block.array[:] = 7", {"block": block})) as pool:
        pool.submit(int).result()
    assert (block.array == 7).all()


def test_the_file_behind_it_has_no_name_that_a_killed_process_would_leave():
    block = SharedBytes(1 << 20)
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= block.array.ctypes.data < end:
            assert line.endswith("(deleted)")
            return
    pytest.fail("the block is not mapped")


def test_room_is_claimed_where_it_is_tight(monkeypatch):
    claims = []
    monkeypatch.setattr(os, "fstatvfs", lambda _: SimpleNamespace(f_bavail=64, f_frsize=1 << 20))
    monkeypatch.setattr(os, "posix_fallocate", lambda file, start, size: claims.append((os.fstat(file).st_size, size)))
    SharedBytes(1 << 20)
    SharedBytes(38 << 20)
    ((file_size, claimed),) = claims
    assert file_size >= claimed >= 38 << 20
