"""The spool's bound, and fetching ahead."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from servers import finish_fetching_ahead
from support import assert_same_cache, flip_bit

import logitcache
from logitcache.remote import client, spool
from logitcache.remote.address import Info
from logitcache.remote.url import Url


def held():
    return sum(map(spool.size_of, spool.folder().glob("*-*")))


@pytest.fixture
def shard_bytes(web):
    logitcache.copy(logitcache.CopyConfig(output="site"))
    return max(path.stat().st_size for path in Path("site/shards").iterdir())


def test_the_bound_holds_while_many_fetch_at_once(monkeypatch):
    monkeypatch.setenv("LOGITCACHE_SPOOL_MB", "0.0035")
    seen = []

    def make(path):
        path.write_bytes(bytes(1000))
        seen.append(held())

    def fetch(number):
        url = Url("s3", "bucket", f"{number % 12}.bin", info=Info(1000))
        spool.fetch(spool.entry("data", url, 1000) / url.name, make)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(fetch, range(36)))
    assert len(seen) >= 12 and max(seen) == 3000


def test_what_a_killed_download_has_left_gives_its_room_back(web, shard_bytes, monkeypatch):
    monkeypatch.setenv("LOGITCACHE_SPOOL_MB", str(1.5 * shard_bytes / 1e6))
    left = spool.folder() / f"data-{'0' * 16}-{shard_bytes}.scratch"
    left.mkdir(parents=True)
    assert_same_cache("cache", f"{web.url}/site", pixels=False, atol=0)
    finish_fetching_ahead()
    assert not left.exists() and held() <= 1.5 * shard_bytes


def test_later_epochs_are_fetched_ahead(web, shard_bytes):
    cache = logitcache.Cache(f"{web.url}/site")
    assert not web.asked(".mdb")
    cache.records(0)
    finish_fetching_ahead()
    assert len(web.asked(".mdb")) == 5
    cache.records(4)
    assert len(web.asked(".mdb")) == 5


def test_a_damaged_or_evicted_copy_is_fetched_again(web, shard_bytes):
    expected = logitcache.Cache().records(0).probs
    logitcache.Cache(f"{web.url}/site").records(0)
    for mishap in (flip_bit, lambda path: shutil.rmtree(path.parent)):
        finish_fetching_ahead()
        mishap(next(spool.folder().glob("*/*-e00000-*.mdb")))
        np.testing.assert_array_equal(logitcache.Cache(f"{web.url}/site").records(0).probs, expected)


@pytest.mark.parametrize(("bound", "message"), [("0.001", "Set LOGITCACHE_SPOOL_MB=1 "), ("5GB", "plain number")])
def test_a_bound_that_cannot_work_is_refused(web, shard_bytes, monkeypatch, bound, message):
    monkeypatch.setenv("LOGITCACHE_SPOOL_MB", bound)
    with pytest.raises(logitcache.ConfigError, match=message):
        logitcache.Cache(f"{web.url}/site").records(0)


def test_a_large_file_comes_in_blocks_that_are_retried_alone(web, bucket):
    data = np.random.default_rng(0).bytes(2 * client.BLOCK_BYTES + 5)
    Path("large.bin").write_bytes(data)
    bucket.upload("large.bin")
    for url, server in ((web.url, web), (bucket.url, bucket.front)):
        server.fault = lambda method, path, server=server: "cut" if len(server.log) == 2 else None
        client.download(Url.parse(f"{url}/large.bin"), Path("copy.bin"))
        assert Path("copy.bin").read_bytes() == data
        assert sum(request.range not in (None, "bytes=0-0") for request in server.log) == 4


def test_local_use_imports_no_back_end_and_copy_no_torch(project):
    code = (
        "import sys, logitcache; from pathlib import Path; from logitcache.data import discovery; "
        "discovery.find(Path('data')); logitcache.copy(logitcache.CopyConfig(output='new')); "
        "sys.exit(str({'torch', 'fsspec', 'aiohttp'} & set(sys.modules) or '') or 0)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
