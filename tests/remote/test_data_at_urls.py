"""Data at URLs gives the samples, labels and pixels that the same files give on disk."""

import io
import shutil
import tarfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import CLASSES, cli, picture

import logitcache
from logitcache.config.runtime import RuntimeConfig
from logitcache.data import discovery
from logitcache.data.index import index
from logitcache.data.media import images
from logitcache.errors import CacheError, ConfigError
from logitcache.remote.url import Url

TINY_SPOOL = "0.02"  # MB, which no archive here fits in


def pack(form):
    """Returns DATA, relative to the working folder."""
    paths = sorted(Path("data").glob("*/*"))
    Path("packed").mkdir()
    if form == "folder":
        shutil.copytree("data", "packed/a b+é%")
        shutil.copy(paths[0], "packed/a b+é%/red/twin #1?.png")  # equal images with two labels keep their order
        return "packed/a b+é%"
    if form == "list":
        Path("list.csv").write_text("path,label\n" + "".join(f"{path},{path.parent.name}\n" for path in paths))
        return "list.csv"
    if form in ("shards", "folder of shards"):
        for number in range(3):
            with tarfile.open(f"packed/train-{number:03}.tar", "w") as archive:
                for path in paths[number::3]:
                    archive.add(path, path.name)
                    label = tarfile.TarInfo(f"{path.stem}.cls")
                    label.size = len(path.parent.name)
                    archive.addfile(label, io.BytesIO(path.parent.name.encode()))
        return "packed/train-{000..002}.tar" if form == "shards" else "packed"
    if form == "zip":
        with zipfile.ZipFile("packed/all.zip", "w") as archive:
            for number, path in enumerate(paths):
                member = zipfile.ZipInfo(path.as_posix())
                if number == 3:  # a header that is longer than any usual one
                    member.extra = b"\xfe\xca" + (3000).to_bytes(2, "little") + bytes(3000)
                archive.writestr(member, path.read_bytes(), zipfile.ZIP_DEFLATED if number % 2 else zipfile.ZIP_STORED)
    elif form == "npz":
        generator = np.random.default_rng(0)
        pixels = np.stack([picture(generator, n % 3, 40, 40) for n in range(12)])
        np.savez_compressed("packed/all.npz", images=pixels, labels=np.arange(12) % 3)
    elif form == "parquet":
        parquet = pytest.importorskip("pyarrow.parquet")
        rows = {"image": [path.read_bytes() for path in paths], "label": [path.parent.name for path in paths]}
        parquet.write_table(pytest.importorskip("pyarrow").table(rows), "packed/all.parquet")
    else:
        with tarfile.open(f"packed/all.{form}", "w:gz" if form == "tar.gz" else "w") as archive:
            archive.add("data")
    return f"packed/all.{form}"


def everything(data):
    listings = discovery.listings_of(data, [])
    found = index(listings, RuntimeConfig(workers=0), strict=True).samples
    roots = discovery.requested(discovery.roots_of(listings), found.keys, found.rows)
    pixels = [images.whole(roots, key, row).tobytes() for key, row in zip(found.keys, found.rows)]
    return list(found.keys), found.classes, found.rows["label"].tolist(), found.digest(), pixels


def spooled_bytes(spool):
    return sum(path.stat().st_size for path in spool.rglob("*") if path.is_file())


@pytest.mark.parametrize("form", ["folder", "list", "shards", "folder of shards", "zip", "tar.gz", "npz", "parquet"])
def test_each_form_on_a_failing_web_server(web, form):
    data = pack(form)
    web.listings = "folder" in form
    web.ranges = form != "zip"
    web.signature = "sig=a%2Fb+c%3D&se=1"
    web.fail_every = 4
    url = Url.parse(f"{web.url}/{data.replace('%', '%25')}?{web.signature}")
    assert everything(url) == everything(Path(data))


@pytest.mark.parametrize("form", ["folder", "folder of shards", "list"])
def test_each_form_in_a_failing_bucket(bucket, form):
    data = pack(form)
    bucket.upload(*(["data", data] if form == "list" else ["packed"]))
    bucket.front.fail_every = 10
    assert everything(Url.parse(f"{bucket.url}/{data}")) == everything(Path(data))


@pytest.mark.parametrize("form", ["shards", "zip"])
def test_archives_that_do_not_fit_are_read_by_ranges(web, spool, monkeypatch, form):
    data = pack(form)
    monkeypatch.setenv("LOGITCACHE_SPOOL_MB", TINY_SPOOL)
    web.fail_every = 7
    assert everything(Url.parse(f"{web.url}/{data}")) == everything(Path(data))
    assert all(request.range for request in web.log)
    assert spooled_bytes(spool) <= 20_000


def test_the_requests_for_images_run_side_by_side(web, monkeypatch):
    monkeypatch.setenv("LOGITCACHE_SPOOL_MB", TINY_SPOOL)
    monkeypatch.setenv("LOGITCACHE_RETRY_SECONDS", "20")
    (listing,) = discovery.find(Url.parse(f"{web.url}/{pack('tar')}")).listings
    web.gate = threading.Barrier(len(listing.keys), timeout=20).wait  # none is answered until all have come
    root = listing.root.requested(listing.keys, listing.spans)
    assert list(root.read(listing.keys, listing.spans)) == [Path(key).read_bytes() for key in listing.keys]


def test_a_tar_is_passed_over_once(web, monkeypatch):
    url = Url.parse(f"{web.url}/{pack('shards')}")
    monkeypatch.setenv("LOGITCACHE_SPOOL_MB", TINY_SPOOL)
    discovery.find(url)
    web.log.clear()
    assert {label for listing in discovery.find(url).listings for label in listing.labels} == set(CLASSES)
    assert {request.range for request in web.log} == {"bytes=0-0"}


@pytest.mark.parametrize(("form", "cause"), [("tar", "range requests"), ("tar.gz", "only plain tar and zip")])
def test_what_cannot_fit_is_refused_with_the_room_that_it_needs(web, spool, monkeypatch, form, cause):
    data = pack(form)
    url = Url.parse(f"{web.url}/{data}")
    web.ranges = form != "tar"
    monkeypatch.setenv("LOGITCACHE_SPOOL_MB", TINY_SPOOL)
    with pytest.raises(ConfigError, match=cause) as refusal:
        discovery.find(url)
    assert not spooled_bytes(spool)
    monkeypatch.setenv("LOGITCACHE_SPOOL_MB", str(refusal.value).partition("LOGITCACHE_SPOOL_MB=")[2].split()[0])
    assert everything(url) == everything(Path(data))


@pytest.mark.parametrize("versions", [True, False])
def test_the_spool_never_serves_an_old_or_damaged_copy(web, spool, versions):
    data = pack("tar")
    url = Url.parse(f"{web.url}/{data}")
    web.versions = versions
    before = everything(url)
    (copy,) = spool.rglob("all.tar")
    copy.write_bytes(bytes(copy.stat().st_size))
    assert everything(url) == before
    Path("data/red").rename("data/tan")
    shutil.rmtree("packed")
    assert everything(url.with_name(Path(pack("tar")).name))[1] == ["blue", "green", "tan"]


def test_an_evicted_archive_is_fetched_again(web, spool):
    (listing,) = discovery.find(Url.parse(f"{web.url}/{pack('tar.gz')}")).listings
    shutil.rmtree(spool)
    assert list(listing.root.read(listing.keys, listing.spans)) == [Path(key).read_bytes() for key in listing.keys]


def test_an_archive_that_changes_while_it_is_indexed_stops_that(bucket, web, monkeypatch):
    data = pack("tar")
    bucket.upload(data)
    monkeypatch.setenv("LOGITCACHE_SPOOL_MB", TINY_SPOOL)
    listed = [discovery.listings_of(Url.parse(f"{server.url}/{data}"), []) for server in (bucket, web)]
    Path(data).write_bytes(bytes(Path(data).stat().st_size))
    bucket.upload(data)
    for listings in listed:
        with pytest.raises(CacheError, match=r"all\.tar has changed"):
            index(listings, RuntimeConfig(workers=0))


def test_eval_predict_and_a_list_with_its_images_elsewhere(web):
    web.listings = True
    Path("own.csv").write_text("".join(f"{p.parent.name}/{p.name},{p.parent.name}\n" for p in Path("val").glob("*/*")))
    local = cli("eval", "--model", "teacher", "--data", "val").json
    assert cli("eval", "--model", "teacher", "--data", f"{web.url}/val/").json == local
    assert cli("eval", "--model", "teacher", "--data", "own.csv", "--set", f"image_root={web.url}/val").json == local
    for data in ("val", next(Path("val").glob("*/*"))):
        asked = [cli("predict", "--model", "teacher", "--data", each).json for each in (data, f"{web.url}/{data}")]
        assert asked[0] == asked[1]


def test_sounds_are_read_by_ranges(web, monkeypatch):
    pytest.importorskip("soundfile")
    from clip_support import hearing, make_sounds, save

    make_sounds("sounds", 6)
    with tarfile.open("sounds.tar", "w") as archive:
        archive.add("sounds")
    monkeypatch.setenv("LOGITCACHE_SPOOL_MB", TINY_SPOOL)
    save(hearing(), "audio", data=f"{web.url}/sounds.tar", cache="heard", epochs=1)
    (there,), (here,) = (logitcache.Cache("heard", data).loader() for data in (None, "sounds"))
    assert there.audio.equal(here.audio) and there.labels.equal(here.labels)


def test_what_is_not_there_is_named(web):
    data = pack("shards")
    Path("packed/train-001.tar").unlink()
    with pytest.raises(ConfigError, match=f"no data at {web.url}/packed/train-001.tar"):
        discovery.find(Url.parse(f"{web.url}/{data}"))
    with pytest.raises(ConfigError, match="gives no listing"):
        discovery.find(Url.parse(f"{web.url}/data"))
    Path("cut.tar").write_bytes(Path("packed/train-000.tar").read_bytes()[:9000])
    with pytest.raises(ConfigError, match=f"{web.url}/cut.tar is damaged"):
        discovery.find(Url.parse(f"{web.url}/cut.tar"))


@pytest.mark.parametrize("name", ["cut.tar", "cut.zip"])
@pytest.mark.parametrize("length", [10, 30_000])
def test_a_damaged_archive_that_is_read_by_ranges_is_named(web, monkeypatch, name, length):
    Path(name).write_bytes(Path(pack(name[-3:])).read_bytes()[:length])
    monkeypatch.setenv("LOGITCACHE_SPOOL_MB", "0")
    with pytest.raises(ConfigError, match=f"{web.url}/{name} is damaged"):
        discovery.find(Url.parse(f"{web.url}/{name}"))


def test_an_archive_whose_name_holds_an_escaped_slash(web):
    found = discovery.find(Url.parse(f"{web.url}/{pack('zip').replace('/', '%2F')}"))
    assert len(found.listings[0].keys) == 37


def test_a_list_of_urls_with_a_signature_each_is_asked_for_again(web):
    pack("shards")
    signed = ",".join(f"train-00{n}.tar?sig=secret{n}" for n in range(3))
    cli("save", "--teacher", "teacher", "--data", f"{web.url}/packed/{{{signed}}}", "--cache", "own", "--epochs", "1")
    assert "give all of it again" in cli("save", "--cache", "own", status=2).stderr


def test_a_misplaced_url_is_shown_without_its_signature(web):
    refused = cli("check", f"{web.url}/cache?sig=secret", status=2).stderr
    assert f"{web.url}/cache" in refused and "secret" not in refused
