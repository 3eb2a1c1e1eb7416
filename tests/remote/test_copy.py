"""`copy` publishes and fetches caches."""

import shutil
import signal
from pathlib import Path

import pytest
from support import (
    STUDENT,
    Command,
    assert_same_cache,
    at,
    cli,
    everything_in,
    flip_bit,
    kinds,
    make_images,
)

import logitcache
from logitcache.cache.local import Local
from logitcache.cache.manifest import Manifest
from logitcache.cache.shards import Shard
from logitcache.stages.copy import strip_paths

FIXTURES = Path(__file__).parents[1] / "fixtures"


def same_records(a, b):
    assert_same_cache(a, b, pixels=False, atol=0)


def test_a_published_cache_is_read_from_a_server_with_no_listings_and_no_ranges(web):
    assert cli("copy", "--output", "site/pets", "--epochs", "3").json["new_shards"] == 3
    web.ranges = web.versions = False
    url = f"{web.url}/site/pets"
    assert cli("check", "--cache", url, "--data", "data", "--teacher", "teacher").json["epochs"] == 3
    assert "Pass --data" in cli("distill", "--student", "resnet10t", *STUDENT, "--cache", url, status=3).stderr
    assert cli("copy", "--cache", url, "--output", "fetched").json["epochs"] == 3
    same_records("site/pets", "fetched")
    cli("save", "--cache", "site/pets", "--data", "data", "--teacher", "teacher", "--epochs", "5")
    same_records("cache", url)
    assert "logitcache copy" in cli("inspect", "--cache", f"{web.url}/cache", status=3).stderr
    web.listings = True
    same_records("cache", f"{web.url}/cache")


def test_no_local_path_is_published_and_the_card_says_what_is_needed(project):
    paths = sorted(Path("data").absolute().glob("*/*"))
    Path("data/red/empty.jpg").touch()
    rows = [f"{path},{path.parent.name}\n" for path in (*paths, Path("data/red/empty.jpg").absolute())]
    Path("list.csv").write_text("".join(rows))
    cli("save", "--teacher", project / "teacher", "--data", "list.csv", "--cache", "own", "--epochs", "1")
    assert any(project.parent.name.encode() in data for data in everything_in("own").values() if data)
    cli("copy", "--cache", "own", "--output", "public")
    assert not any(project.parent.name.encode() in data for data in everything_in("public").values() if data)
    manifest, card = Manifest.read(Path("public")), Path("public/README.md").read_text()
    assert manifest.id == Manifest.read(Path("own")).id
    assert all(
        text in card for text in ("`teacher`", manifest.teachers[0].weights, "37 files", "`blue`, `green`, `red`")
    )
    cli("check", "--cache", "public", "--data", "data", "--teacher", "teacher", "--all")


def test_what_people_add_to_the_card_stays(project):
    cli("copy", "--output", "one", "--epochs", "1")
    card = Path("one/README.md")
    card.write_text(f"License: CC0\n{card.read_text()}Thanks\n")
    cli("copy", "--output", "one", "--epochs", "2")
    cli("copy", "--cache", "one", "--output", "two")
    text = Path("two/README.md").read_text()
    assert text.startswith("License: CC0\n") and text.endswith("Thanks\n")
    assert "2 epochs" in text and "1 epoch" not in text


def test_it_goes_through_a_failing_bucket_and_mends_a_half_uploaded_shard(bucket):
    bucket.front.fail_every = 9
    make_images("data", 3, seed=4)
    cli("save", "--append")
    url = f"{bucket.url}/pets"
    assert cli("copy", "--output", url, "--epochs", "2").json["new_shards"] == 4
    shard = bucket.keys("pets/shards/")[0]
    bucket.put(shard, bucket.get(shard)[:8192])
    again = cli("copy", "--output", url)
    assert (again.json["shards"], again.json["new_shards"]) == (10, 7) and "cut short" in again.stderr
    cli("copy", "--cache", url, "--output", "back")
    same_records("cache", "back")
    cli("check", "--cache", "back", "--data", "data", "--no-teacher")


@pytest.mark.slow
def test_a_killed_copy_is_an_unfinished_cache_and_resumes(project):
    Command("copy", "--output", "new", prepare=at(Shard, "verify", 5)).wait(-signal.SIGKILL)
    assert "incomplete_epoch" in kinds("--cache", "new", "--data", "data", "--no-teacher")
    cli("copy", "--output", "new")
    same_records("cache", "new")
    assert cli("copy", "--output", "new").json["new_shards"] == 0


def test_a_damaged_shard_is_not_passed_on(web):
    cli("copy", "--output", "site")
    shard = sorted(Path("site/shards").iterdir())[2]
    flip_bit(shard)
    for number, source in enumerate(("site", f"{web.url}/site")):
        assert f"{source}/shards/{shard.name}" in cli("copy", "--cache", source, "--output", number, status=3).stderr
        assert not Path(str(number), "shards", shard.name).exists()


def test_a_refused_copy_changes_nothing(web):
    cli("save", "--teacher", "teacher", "--data", "data", "--cache", "other", "--epochs", "0", "--seed", "1")
    before = everything_in(".")
    refusals = {
        ("other",): (3, "another cache"),
        ("data",): (2, "other files"),
        ("./cache/",): (2, "the cache itself"),
        ("teacher/config.json",): (2, "is a file"),
        (f"{web.url}/new",): (2, "can only be read"),
        ("new", "--epochs", "6"): (3, "has 5 complete epochs"),
    }
    for arguments, (status, text) in refusals.items():
        assert text in cli("copy", "--output", *arguments, status=status).stderr
    assert everything_in(".") == before


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_cache_of_an_earlier_release_is_published_and_replays_from_urls(web, name):
    shutil.copytree(FIXTURES / name, "old")
    logitcache.copy(logitcache.CopyConfig(cache=Path("old/cache"), output=Path("site")))
    assert Manifest.read(Path("site")).format == Manifest.read(Path("old/cache")).format
    web.listings = True
    there = logitcache.Cache(f"{web.url}/site", f"{web.url}/old/data")
    here = logitcache.Cache("old/cache", "old/data")
    for one, other in zip(here.loader(), there.loader(), strict=True):
        assert one.images.equal(other.images) and one.labels.equal(other.labels)
        assert one.soft_targets().equal(other.soft_targets())


def test_the_epochs_of_a_copy_stay_whole_when_images_were_appended(project):
    cli("copy", "--output", "public", "--epochs", "3")
    make_images("more", 3, seed=7)
    cli("save", "--append", "--unlabelled", "more")
    assert cli("copy", "--output", "public", "--epochs", "1").json["epochs"] == 3
    assert "--data DATA --unlabelled DATA --no-teacher" in Path("public/README.md").read_text()
    cli("check", "--cache", "public", "--data", "data", "--unlabelled", "more", "--no-teacher")


def test_paths_among_the_teachers_arguments_are_not_published():
    arguments = {"depth": 3, "files": ["/home/a/b.pt"], "inner": {"weights": "../c.pt", "sizes": [1, 2]}}
    shared = strip_paths.local(Local(teacher_settings={"teacher_kwargs": arguments}))
    assert shared.teacher_settings == {"teacher_kwargs": {"depth": 3, "inner": {"sizes": [1, 2]}}}
