"""Archives, tables of rows and Python sequences give the cache that the folder gives."""

import io
import json
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import CLASSES, STUDENT, assert_same_cache, cli, flip_bit, kinds, views

import logitcache
from logitcache.cache.local import Local
from logitcache.data import discovery, patterns

SAVE = ["save", "--teacher", "teacher", "--cache", "new", "--topk", "2", "--epochs", "5", "--data"]


def images(folder="data"):
    return sorted(Path(folder).glob("*/*"))


def write_tar(path, members, mode="w"):
    Path(path).parent.mkdir(exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def tree():
    return {f"./wrapper/{path}": path.read_bytes() for path in images()} | {"./wrapper/._data": b"", "README": b"hi"}


def as_zip(method):
    with zipfile.ZipFile("all.zip", "w", method) as archive:
        for part, folder in (("train", "data"), ("val", "val")):
            for path in images(folder):
                archive.write(path, f"set/{part}/{path.relative_to(folder)}")
    return "all.zip"


def as_webdataset():
    for shard in range(3):
        members = {}
        for path in images()[shard::3]:
            members |= {path.name: path.read_bytes(), f"{path.stem}.cls": str(CLASSES.index(path.parent.name)).encode()}
        write_tar(f"shards/part-{shard + 9:03}.tar", members)
    return "shards/part-{009..011}.tar"


def as_class_archives():
    for name in CLASSES:
        write_tar(f"classes/{name}.tar", {path.name: path.read_bytes() for path in Path("data", name).iterdir()})
    return "classes"


def as_rows(extension):
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow import parquet

    features = {"label": {"names": CLASSES[::-1], "_type": "ClassLabel"}, "image": {"_type": "Image"}}
    for name, paths in {"train-0": images()[:20], "train-1": images()[20:], "test-0": images("val")}.items():
        rows = [
            {"image": {"bytes": p.read_bytes(), "path": None}, "label": 2 - CLASSES.index(p.parent.name)} for p in paths
        ]
        table = pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps({"info": {"features": features}})})
        path = Path("rows", "data" if extension == "parquet" else name[:-2], f"{name}.{extension}")
        path.parent.mkdir(parents=True, exist_ok=True)
        if extension == "parquet":
            parquet.write_table(table, path, row_group_size=7)
        else:
            with pyarrow.ipc.new_stream(path, table.schema) as writer:
                writer.write_table(table, max_chunksize=7)
    return "rows"


FORMS = {
    "tar": lambda: write_tar("all.tar", tree()),
    "tar.gz": lambda: write_tar("all.tar.gz", tree(), "w:gz"),
    "stored zip": lambda: as_zip(zipfile.ZIP_STORED),
    "deflated zip": lambda: as_zip(zipfile.ZIP_DEFLATED),
    "webdataset": as_webdataset,
    "class archives": as_class_archives,
    "parquet": lambda: as_rows("parquet"),
    "arrow": lambda: as_rows("arrow"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_source_gives_the_same_cache(project, spool, form):
    data = FORMS[form]()
    saved = cli(*SAVE, data, "-j", "2")
    assert spool.exists() == ("unpacked once" in saved.stderr) == (form in ("tar.gz", "parquet"))
    assert_same_cache("cache", "new")
    (ours,), (theirs,) = logitcache.Cache("new").loader(0), logitcache.Cache().loader(0)
    assert torch.equal(ours.labels, theirs.labels) and torch.equal(ours.soft_targets(2), theirs.soft_targets(2))
    shutil.rmtree("data")
    assert cli("check", "--data", data).json["ok"]  # the folder's cache, with the images in this layout
    result = cli("distill", "--student", "resnet10t", *STUDENT, "--cache", "new", "--epochs", "1").json
    assert (result["top1"] is not None) == (form in ("stored zip", "deflated zip", "parquet", "arrow"))


def test_a_python_sequence(project):
    files = [(path.read_bytes(), path.parent.name) for path in images()]
    logitcache.save(logitcache.SaveConfig(teacher="teacher", data=files, cache="new", topk=2, epochs=5, workers=1))
    assert all(
        map(torch.equal, views(logitcache.Cache("new", files), 1, workers=1, start_method="spawn"), views("cache", 1))
    )
    pixels = [{"image": np.asarray(Image.open(path)), "label": CLASSES.index(path.parent.name)} for path in images()]
    logitcache.save(logitcache.SaveConfig(teacher="teacher", data=pixels, cache="pixels", epochs=1))
    config = logitcache.CheckConfig(cache="pixels", data=[Image.open(path) for path in reversed(images())])
    assert (
        logitcache.check(config).ok
        and logitcache.evaluate(logitcache.EvalConfig(model="teacher", data=pixels)).top1 == 100
    )
    with pytest.raises(logitcache.ConfigError, match="no transform"):
        logitcache.evaluate(logitcache.EvalConfig(model="teacher", data=[(torch.zeros(3, 8, 8), 0)]))


def test_numbered_shards_are_no_classes_and_can_be_added(project):
    for shard in range(3):
        write_tar(f"shards/part-{shard}.tar", {path.name: path.read_bytes() for path in images()[shard::3]})
    Path("shards/part-0.tar").rename("later.tar")
    assert cli(*SAVE, "shards").json["teacher_top1"] is None
    Path("later.tar").rename("shards/part-0.tar")
    appended = cli("save", "--cache", "new", "--append")
    assert appended.json["new_records"] == 5 * 13 and "moved" not in appended.stderr


@pytest.mark.parametrize("form", ["tar", "tar.gz", "deflated zip"])
def test_a_cut_archive_is_refused(project, form):
    data = FORMS[form]()
    for length in (os.path.getsize(data) // 1024 * 512, 700):
        os.truncate(data, length)
        assert "cut short" in cli(*SAVE, data, status=2).stderr


@pytest.mark.parametrize("form", ["tar", "deflated zip"])
def test_a_changed_member_is_noticed(project, form):
    cli(*SAVE, data := FORMS[form]())
    flip_bit(data, discovery.find(Path(data)).listings[0].spans[3][0] + 300)
    assert set(kinds("--cache", "new")) == {"changed_image"}


def test_an_archive_cannot_name_files_outside_itself(project):
    with tarfile.open(write_tar("all.tar", tree() | {"../escape.jpg": images()[0].read_bytes()}), "a") as archive:
        link = tarfile.TarInfo("wrapper/data/red/link.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, str(images("val")[0].absolute())
        archive.addfile(link)
    assert cli(*SAVE, "all.tar").json["samples"] == 37 and not Path("../escape.jpg").exists()


def test_brace_patterns():
    assert patterns.expand("{a,b}-{08..10}") == ["a-08", "a-09", "a-10", "b-08", "b-09", "b-10"]
    with pytest.raises(logitcache.ConfigError, match="limit"):
        patterns.expand("{0..9999}{0..9999}")


def test_huge_data_opens_without_a_listing_and_is_still_verified(project, monkeypatch):
    monkeypatch.setattr("logitcache.replay.open_cache.LIST_UP_TO", 10)
    expected = views("cache", 0)[0]
    cli("save")
    with monkeypatch.context() as patch:
        patch.setattr(discovery, "list_training", None)
        assert torch.equal(views("cache", 0)[0], expected)
        images()[0].rename("data/red/moved.jpg")
        with pytest.raises(logitcache.CacheError, match="give --data"):
            views("cache", 0)
    cli("save")
    assert not Local.read(Path("cache")).roots and torch.equal(views("cache", 0)[0], expected)


@pytest.mark.parametrize("item", [lambda path: np.asarray(Image.open(path)), Image.open, Path.read_bytes, str])
def test_a_list_of_unlabelled_images_is_one_source(project, item):
    config = logitcache.SaveConfig(
        teacher="teacher", unlabelled=[item(path) for path in images()], cache="new", epochs=0
    )
    assert logitcache.save(config).samples == 37


def test_class_archives_that_sound_like_a_split(project):
    names = ["bullet_train", "blood_test", "test_tube"]
    for name, path in zip(names, images()):
        write_tar(f"classes/{name}.tar", {"a.jpg": path.read_bytes()})
    assert sorted(listing.labels[0] for listing in discovery.find(Path("classes")).listings) == sorted(names)
