"""`save`, `check` and `distill` with a cache in a bucket."""

import pickle
import shutil
import signal
from pathlib import Path

import pytest
from servers import finish_fetching_ahead
from support import STUDENT, Command, assert_same_cache, assert_same_weights, at, cli, kinds, make_images

import logitcache
from logitcache.cache import writer
from logitcache.cache.segments import DamagedList
from logitcache.cache.shards import DamagedShard

SAVE = ["save", "--teacher", "teacher", "--topk", "2", "--set", "embeddings=null"]
DISTILL = ["distill", "--student", "resnet10t", *STUDENT, "--epochs", "3"]


@pytest.mark.slow
def test_save_check_and_distill_in_a_bucket_that_fails_one_request_in_twenty(bucket):
    bucket.upload("data", "val")
    bucket.front.fail_every = 20
    cache = f"{bucket.url}/caches/one"
    saved = cli(*SAVE, "--data", f"{bucket.url}/data", "--cache", cache, "--epochs", "5").json
    assert (saved["cache"], saved["epochs"]) == (cache, 5) and not Path("s3:").exists()
    assert saved["bytes"] == sum(len(bucket.get(key)) for key in bucket.keys("caches") if "inventory" not in key)
    assert_same_cache("cache", cache, atol=0)
    assert cli("check", "--cache", cache).json["views"] == 128
    cli(*DISTILL, "--val", "val", "--output", "here")
    cli(*DISTILL, "--val", f"{bucket.url}/val", "--cache", cache, "--output", "there", "-j", "1")
    assert_same_weights("here", "there")
    assert sum(request.fault is not None for request in bucket.front.log) > 15


@pytest.mark.slow
def test_parts_fill_one_cache_at_once(bucket):
    cache = f"{bucket.url}/c"
    jobs = [Command(*SAVE, "--data", "data", "--cache", cache, "--epochs", "5", "--part", f"{n}/3") for n in range(3)]
    assert sum(job.wait().json["new_records"] for job in jobs) == 5 * 37
    assert_same_cache("cache", Path(cache))  # pathlib drops one of the two slashes
    assert len(bucket.keys("c/shards/")) == 5


@pytest.mark.slow
def test_a_killed_save_resumes_and_makes_a_half_uploaded_shard_again(bucket):
    given = [*SAVE, "--data", "data", "--cache", f"{bucket.url}/c", "--epochs", "5", "-b", "16"]
    Command(*given, prepare=at(writer.ShardWriter, "add", 8)).wait(-signal.SIGKILL)
    _, second = bucket.keys("c/shards/")
    bucket.put(second, bucket.get(second)[:8192])
    resumed = cli(*given)
    assert resumed.json["new_records"] == 4 * 37 - 16 and "cut short" in resumed.stderr
    assert_same_cache("cache", f"{bucket.url}/c")
    finish_fetching_ahead()
    bucket.front.log.clear()
    make_images("data", 6, seed=5)
    assert cli("save", "--cache", f"{bucket.url}/c", "--append").json["new_records"] == 5 * 6
    assert not bucket.front.asked(second)


def test_damage_in_the_bucket_is_found_despite_a_good_copy_in_the_spool(bucket):
    bucket.upload("cache")
    cache = f"{bucket.url}/cache"
    shard = bucket.keys("cache/shards/")[1]
    logitcache.Cache(cache).records(1)
    bucket.put(shard, bucket.get(shard)[:-1] + b"x")
    given = ["--cache", cache, "--data", "data", "--teacher", "teacher"]
    assert f"{bucket.url}/{shard}" in kinds(*given)["damaged_shard"]
    assert "is damaged" in cli(*DISTILL, *given[:4], status=3).stderr
    kinds(*given, "--repair")
    assert cli("save", *given).json["new_records"] == 37
    cli("check", *given)


def test_a_failing_server_is_no_reason_to_repair(bucket, monkeypatch):
    monkeypatch.setenv("LOGITCACHE_RETRY_SECONDS", "0.2")
    bucket.upload("cache")
    before = bucket.keys()
    bucket.front.fault = lambda method, path: "503" if path.endswith(".mdb") else None
    failed = cli("check", "--cache", f"{bucket.url}/cache", "--data", "data", "--no-teacher", "--repair", status=1)
    assert "503" in failed.stderr and bucket.keys() == before


def test_a_refused_save_leaves_nothing(bucket, web):
    assert "can only be read" in cli(*SAVE, "--data", "data", "--cache", f"{web.url}/c", status=2).stderr
    assert "no such bucket" in cli(*SAVE, "--data", "data", "--cache", "s3://absent/c", status=2).stderr
    assert "There is no cache" in cli("inspect", "--cache", f"{bucket.url}/c", status=2).stderr
    late = cli(*SAVE, "--data", "data", "--cache", f"{bucket.url}/c", "--set", "views_per_decode=16", status=2)
    assert "block_epochs" in late.stderr and bucket.front.asked("", "PUT")
    assert not bucket.keys() and not web.log


def test_a_head_goes_on_embeddings_in_a_bucket(bucket):
    cli(*SAVE, "--set", "embeddings=fp16", "--data", "data", "--cache", f"{bucket.url}/features", "--epochs", "2")
    cli("save", "--from", f"{bucket.url}/features", "--topk", "2", "--cache", f"{bucket.url}/logits")
    shutil.rmtree("cache")
    cli(*SAVE, "--data", "data", "--epochs", "2")
    assert_same_cache("cache", f"{bucket.url}/logits", atol=5e-3)


def test_the_last_part_does_not_take_the_cut_shard_of_another_for_whole(bucket):
    given = [*SAVE, "--data", "data", "--cache", f"{bucket.url}/c", "--epochs", "2", "--part"]
    cli(*given, "0/2")
    (shard,) = bucket.keys("c/shards/")
    bucket.put(shard, bucket.get(shard)[:8192])
    last = cli(*given, "1/2")
    assert last.json["epochs"] == 1 and "wait for the other parts" in last.stderr
    assert cli(*given, "0/2").json["epochs"] == 2


def test_unlabelled_urls_add_up_and_can_give_way_to_local_copies(bucket):
    for seed, name in enumerate(("one", "two"), 7):
        make_images(name, 3, seed=seed)
        bucket.upload(name)
        cli("save", "--append", "--unlabelled", f"{bucket.url}/{name}")
    assert cli("check", "--no-teacher").json["ok"] and len(logitcache.Cache().keys) == 43
    bucket.front.log.clear()
    cli("check", "--no-teacher", "--unlabelled", "one", "--unlabelled", "two")
    assert not bucket.front.log


def test_errors_travel_between_processes():
    for error in (DamagedShard(Path("a.mdb"), "it is cut short"), DamagedList(Path("a.bin"), "it is empty")):
        sent = pickle.loads(pickle.dumps(error))
        assert (type(sent), str(sent), vars(sent)) == (type(error), str(error), vars(error))


def test_a_recording_in_a_bucket(bucket):
    from datasets_to_record import STORE, HomeMade, Pictures, teacher

    data, cache = Pictures(HomeMade()), f"{bucket.url}/recorded"
    assert logitcache.record(data, teacher, cache, 2, store=STORE).new_records == 20
    assert logitcache.record(data, teacher, cache).new_records == 0 and cli("check", "--cache", cache).json["ok"]
    cli("copy", "--cache", cache, "--output", "fetched")
    there, here = (logitcache.Replay(data, each)[3][1]["masks"] for each in (cache, "fetched"))
    assert there.equal(here) and there.shape == (6, 12, 12)
