"""A damaged cache or changed data is named, and never yields a wrong target."""

import os
import shutil
from pathlib import Path

import lmdb
import numpy as np
import pytest
import torch
from support import CLASSES, STUDENT, Command, assert_same_cache, cli, flip_bit, kinds, make_images, make_teacher, views

import logitcache
from logitcache import files
from logitcache.cache import segments
from logitcache.cache.local import Local, RememberedModel
from logitcache.cache.store import Store
from logitcache.data.samples import Keys, Samples
from logitcache.replay.view_loader import ViewLoader

DISTILL = ["distill", "--student", "resnet10t", *STUDENT, "--epochs", "5"]
SAVE_AGAIN = ["save", "--topk", "2", "--set", "embeddings=null"]  # as the template was saved


def shard(epoch, cache="cache"):
    return next(Path(cache, "shards").glob(f"s000-e{epoch:05}-*"))


def swap(a, b):
    data = a.read_bytes()
    a.write_bytes(b.read_bytes())
    b.write_bytes(data)


def under_honest_name(path, data):
    path.unlink()
    path.with_name(f"{path.stem[:-16]}{files.checksum(data)}.mdb").write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        lambda: flip_bit(shard(1), -100),
        lambda: os.truncate(shard(1), 8192),
        lambda: os.truncate(shard(1), 0),
        lambda: shard(1).write_bytes(shard(2).read_bytes()),
        lambda: under_honest_name(shard(1), shard(2).read_bytes()),
        lambda: under_honest_name(shard(1), shard(1).read_bytes()[:8192]),
        lambda: under_honest_name(shard(1), bytes(20_000)),
    ],
)
def test_a_damaged_shard_is_named_repaired_and_made_again(project, template, damage):
    damage()
    found = Command("check", "--no-teacher").wait(3).json["problems"]
    assert [problem["kind"] for problem in found] == ["damaged_shard"] and shard(1).name in found[0]["message"]
    assert shard(1).name in cli(*DISTILL, status=3).stderr
    with pytest.raises(logitcache.CacheError, match="damaged"):
        logitcache.Cache().records(1)
    assert len(cli("check", "--repair", status=3).json["repaired"]) == 1
    assert cli("save").json["new_records"] == 37
    assert_same_cache("cache", template / "cache")


def test_a_shard_from_another_teachers_cache_is_refused(project):
    make_teacher("other", CLASSES, trained=True, seed=1)
    cli("save", "--teacher", "other", "--data", "data", "--cache", "new", "--epochs", "1", "--topk", "2")
    shard(0).unlink()
    shutil.copy(shard(0, "new"), "cache/shards")
    assert "another cache" in kinds("--no-teacher")["damaged_shard"]


def test_a_shard_damaged_while_open_is_noticed(project, monkeypatch):
    monkeypatch.setattr("logitcache.cache.grid.KEPT_CHUNKS", 0)
    cache = logitcache.Cache()
    cache.records(1)
    os.truncate(shard(1), 8192)
    with pytest.raises(logitcache.CacheError, match="damaged"):
        cache.records(1)


def test_any_subset_of_whole_epochs_is_usable(project):
    expected = views("cache", 3)
    shard(0).unlink()
    assert "s000-e00000" in kinds("--no-teacher")["missing_shard"]
    cache = logitcache.Cache()
    assert (cache.epochs, cache.complete_epochs) == (4, [1, 2, 3, 4]) and torch.equal(views(cache, 3)[0], expected[0])
    assert "Using its 4 complete one(s)" in cli(*DISTILL).stderr


@pytest.mark.parametrize("how", [flip_bit, Path.unlink])
@pytest.mark.parametrize(
    ("pattern", "kind"), [("manifest*", "manifest"), ("samples/*", "samples"), ("head.bin", "head")]
)
def test_other_files_are_made_again_without_the_teachers_work(project, template, pattern, kind, how):
    how(next(Path("cache").glob(pattern)))
    cli(*DISTILL, status=3)
    assert set(kinds("--no-teacher", "--repair")) == {kind}
    if kind == "manifest":
        assert "other images or settings" in cli(*SAVE_AGAIN, "--seed", "1", status=3).stderr
    assert cli(*SAVE_AGAIN).json["new_records"] == 0
    assert_same_cache("cache", template / "cache")


def test_damaged_local_paths_are_given_again(project):
    flip_bit("cache/local.msgpack")
    assert "local" in kinds("--repair")
    assert "--data" in cli(*DISTILL, status=3).stderr
    assert cli("check", "--data", "data", "--teacher", "teacher").json["ok"]


def test_changed_and_missing_images(project, monkeypatch):
    changed, gone = sorted(Path("data/red").iterdir())[:2]
    flip_bit(changed)
    gone.unlink()
    found = kinds("--no-teacher")
    assert changed.name in found["changed_image"] and gone.name in found["missing_image"] and len(found) == 2
    assert "--skip-changed" in cli(*DISTILL, status=3).stderr
    cli("save", "--epochs", "6", status=3)
    with pytest.raises(logitcache.CacheError, match="changed"):
        logitcache.Cache().dataset()
    shown, build = set(), ViewLoader.facts

    def watched(*arguments):
        facts = build(*arguments)
        shown.update(facts["samples"].tolist(), facts["partners"].tolist())
        return facts

    monkeypatch.setattr(ViewLoader, "facts", watched)
    assert cli(*DISTILL, "--skip-changed").json["steps"] == 25
    keys = logitcache.Cache().keys
    assert {keys[n] for n in range(37) if n not in shown} == {f"red/{changed.name}", f"red/{gone.name}"}


@pytest.mark.parametrize("workers", [0, 2])
def test_large_data_is_verified_as_it_is_read(project, monkeypatch, workers):
    monkeypatch.setattr("logitcache.data.locate.HASH_ALL_FILES", 0)
    flip_bit(changed := min(Path("data/red").iterdir()))
    assert changed.name in cli(*DISTILL, "-j", workers, status=3).stderr
    assert changed.name in kinds("--no-teacher", "--all")["changed_image"]


@pytest.mark.parametrize("hash_all", [0, 100])
def test_moved_renamed_and_relabelled_images_are_found_by_content(project, monkeypatch, hash_all):
    monkeypatch.setattr("logitcache.data.locate.HASH_ALL_FILES", hash_all)
    expected, (moved, a, b) = views("cache", 0), sorted(Path("data/red").iterdir())[:3]
    position = logitcache.Cache().keys.index(f"red/{moved.name}")
    moved.rename("data/blue/was red.jpg")
    swap(a, b)
    Path("data").rename("elsewhere")
    assert "--data" in kinds("--no-teacher")["missing_image"]
    cache = logitcache.Cache("cache", data="elsewhere")
    assert all(map(torch.equal, views(cache, 0), expected))
    (batch,) = cache.loader(0)
    assert batch.labels[batch.samples == position].tolist() == [CLASSES.index("blue")]
    saved = cli("save", "--data", "elsewhere")
    assert saved.json["new_records"] == 0 and "1 image(s) have a new label" in saved.stderr
    assert cli("check").json["ok"]


def test_append_runs_the_teacher_on_new_images_alone(project):
    before, records = views("cache", 2), logitcache.Cache().records(2)
    make_images("data", 5, seed=3)
    assert "5 new file(s)" in cli("check", "--no-teacher").stderr
    assert cli("save").json["new_records"] == 0
    result = cli("save", "--append", "--epochs", "1").json
    assert (result["samples"], result["new_records"], result["epochs"]) == (42, 25, 5)
    assert cli("save", "--append").json["new_records"] == 0
    assert torch.equal(views("cache", 2)[0][:37], before[0])
    assert np.array_equal(logitcache.Cache().records(2).probs[:37], records.probs)
    assert cli("check", "--all").json["views"] == 210 and cli(*DISTILL).json["steps"] == 30
    next(Path("cache/samples").glob("001-*")).unlink()
    assert "sample list is missing" in kinds("--no-teacher")["samples"]
    assert cli("save", "--append").json["new_records"] == 0
    make_images("data", 2, seed=4, classes=["purple"])
    assert "purple" in cli("save", "--append", status=3).stderr


def test_moved_copied_and_read_only(project, tmp_path, monkeypatch):
    cli("save")
    shutil.copytree("cache", tmp_path / "alone")
    assert cli("check", "--cache", tmp_path / "alone").json["ok"]
    monkeypatch.chdir(project.rename(tmp_path / "together"))
    stamps = {
        path: path.stat().st_mtime_ns for part in ("cache", "data") for path in [Path(part), *Path(part).rglob("*")]
    }
    for path in stamps:
        path.chmod(0o555)
    assert cli("check").json["ok"] and cli(*DISTILL, "-j", "1").json["steps"] == 25
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}  # root may write regardless
    for path in stamps:
        path.chmod(0o755)


def test_a_cache_cannot_import_code(project):
    Path("trap.py").write_text("open('sprung', 'w')")
    Local.read(Path("cache")).model_copy(update={"teachers": [RememberedModel(prefix="py:trap:make")]}).write(
        Path("cache")
    )
    for command in (["check"], ["save"], [*DISTILL, "--live"]):
        assert "--teacher py:trap:make" in cli(*command, status=2).stderr
    assert not Path("sprung").exists()


@pytest.mark.parametrize("absolute", [False, True])
def test_a_cache_cannot_name_files_outside_the_data(project, absolute):
    samples = Store(Path("cache")).segments[0].samples
    keys = list(samples.keys)
    outside = Path("data", keys[0]).rename("outside.jpg")
    keys[0] = str(outside.absolute()) if absolute else "../outside.jpg"
    segments.write(Path("cache"), 0, "", Samples(samples.rows, Keys.of(keys), samples.classes), {})
    assert "outside.jpg" in kinds("--no-teacher")["missing_image"]


@pytest.mark.parametrize(("saved", "checked"), [("bf16", "fp32"), ("fp32", "bf16")])
def test_another_precision_is_recorded_and_passes(project, saved, checked):
    cli(
        "save",
        "--teacher",
        "teacher",
        "--data",
        "val",
        "--cache",
        "new",
        "--epochs",
        "1",
        "--set",
        f"precision={saved}",
    )
    assert Store(Path("new")).manifest.precision == saved
    assert cli("check", "--cache", "new", "--set", f"precision={checked}").json["error"] > 2e-4


def test_an_unfinished_append_leaves_the_cache_usable_and_a_lost_manifest_recoverable(project):
    make_images("data", 5, seed=3)
    cli("save", "--append", "--epochs", "0")
    result = cli(*DISTILL)
    assert result.json["steps"] == 25 and "5 appended" in result.stderr
    Path("cache/manifest.msgpack").unlink()
    assert cli(*SAVE_AGAIN).json["new_records"] == 25


def test_repair_keeps_shards_that_are_not_at_fault(project, monkeypatch):
    def no_memory(*_, **__):
        raise lmdb.MemoryError("Cannot allocate memory")

    with monkeypatch.context() as patch:
        patch.setattr(lmdb, "open", no_memory)
        assert "Cannot map" in cli("check", "--repair", status=1).stderr
    with monkeypatch.context() as patch:
        patch.setattr("logitcache.replay.draws.scramble", lambda state: state * np.uint64(3))
        assert "drifted_pixels" in kinds("--repair", "--no-teacher")
    assert logitcache.Cache().epochs == 5


def test_damage_is_reported_even_if_the_teacher_is_gone_and_parts_share_the_work(project):
    assert [cli("check", "--all", "-b", "8", "--part", f"{n}/2").json["views"] for n in (0, 1)] == [105, 80]
    shutil.rmtree("teacher")
    flip_bit(shard(1))
    assert set(kinds()) == {"damaged_shard"}
