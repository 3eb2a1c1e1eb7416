"""A layout is decided once: added rows and files do not change how the old ones are read."""

import shutil
from pathlib import Path

import pytest
from data_support import classes_in, picture, pictures, rows, write
from support import STUDENT, cli

import logitcache
from logitcache import files
from logitcache.cache.local import Local
from logitcache.config.data import DataConfig
from logitcache.data import tags
from logitcache.data.layouts import layout
from logitcache.errors import ConfigError

pytestmark = pytest.mark.usefixtures("empty")

FLAT = pictures("{n}.png", 12)
NEW = pictures("new{n}.png", 9)


def reading(data, record):
    """Each image's split and classes. The record goes through the form in which a cache stores it."""
    parts = layout.understand(Path(data), DataConfig(), record).parts
    record.update(files.unpack(files.pack(record)))
    return {
        (Path(listing.root.path).name, key.removeprefix(listing.root.prefix)): (split, tags.names_of(label))
        for split, listings in parts.items()
        for listing in listings
        for key, label in zip(listing.keys, listing.labels)
    }


def grown(table, more, name="l.csv"):
    return f"d/{name}", FLAT | NEW | {name: table}, {name: table + more}


def archive(content):
    return write(content, "scratch.tar").read_bytes()


GROWTH = {
    "a folder beside the wrapper": lambda: ("d", classes_in("images", 12), pictures("extra/{n}.png", 3)),
    "splits beside the classes": lambda: ("d", classes_in(".", 12), classes_in("train", 9) | classes_in("test", 6)),
    "a second data set": lambda: (
        "d",
        classes_in("a/train", 9) | classes_in("a/test", 6),
        classes_in("b/train", 9) | classes_in("b/test", 6),
    ),
    "a table of other labels": lambda: ("d", classes_in(".", 6), {"metadata.csv": "file_name,label\nant/0.png,x\n"}),
    "a list of test images": lambda: ("d", classes_in(".", 6), {"test.txt": "ant/0.png\nbee/1.png\n"}),
    "a label beside one image": lambda: ("d", classes_in(".", 6), {"ant/0.cls": "7"}),
    "a name with no split": lambda: ("d", pictures("train_{n}.png", 6) | pictures("test_{n}.png", 3), NEW),
    "an archive beside few images": lambda: ("d", pictures("{n}.png", 3), {"more.tar": archive(NEW)}),
    "many images beside an archive": lambda: ("d", {"all.tar": archive(FLAT)}, pictures("{n}.png", 60)),
    "a second archive": lambda: ("d", {"one.tar": archive(FLAT)}, {"two.tar": archive(NEW)}),
    "rare classes": lambda: grown(rows("path,kind", "{n}.png,{name}", 3), rows("", "new{n}.png,new{n}", 9)),
    "a column that begins to repeat": lambda: grown(
        rows("path,kind,place", "{n}.png,{name},p{n}", 12), rows("", "new{n}.png,{name},p0", 9)
    ),
    "cells that look like tags": lambda: grown(
        "path,label\n0.png,sea lion\n1.png,red fox\n2.png,grey owl\n",
        "".join(f"new{n}.png,{word}\n" for n, word in enumerate(["sea", "lion", "red", "fox", "grey", "owl"])),
    ),
    "another separator": lambda: grown("path,tags\n0.png,a b\n1.png,b c\n2.png,a\n", "new0.png,a|b\n"),
    "a list among parted cells": lambda: grown("path,tags\n0.png,a|b\n1.png,b\n2.png,a\n", "new0.png,['c']\n"),
    "an unknown split": lambda: grown(
        rows("path,label,use", "{n}.png,{name},train", 9) + "9.png,ant,test\n", rows("", "new{n}.png,ant,later", 9) * 2
    ),
    "training rows after test rows": lambda: grown(
        rows("path,label,split", "{n}.png,{name},test", 12), "new0.png,ant,train\n"
    ),
    "another delimiter": lambda: grown("0.png ant\n1.png bee\n", "new0.png a,b\n" * 3 + "#,\n" * 3, "l.txt"),
    "a second column of paths": lambda: grown(
        "before,after,label\n,0.png,ant\n,1.png,bee\n", "new0.png,new1.png,ant\n"
    ),
    "a path in a list of ids": lambda: grown("id,label,note\n0,ant,\n1,bee,\n", "new0,ant,like 1.png\n"),
    "a longer line": lambda: grown(rows("", "{n}.png {name} 0.{n}5", 12), "new0.png sea lion 0.5\n", "l.txt"),
}


@pytest.mark.parametrize("name", GROWTH)
def test_additions_do_not_change_how_the_old_images_are_read(name):
    data, before, added = GROWTH[name]()
    write(before)
    old = reading(data, record := {})
    assert old and reading(data, record) == old
    write(added)
    assert old.items() <= reading(data, record).items()
    try:
        guessed_anew = reading(data, {})
    except ConfigError:
        return
    assert not old.items() <= guessed_anew.items(), "this addition sways no guess, so it tests nothing"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("path,label\n0.png,ant\n1.png,bee\n", "path;label\n0.png;ant\n1.png;bee\n"),
        ("path,label\n0.png,ant\n1.png,bee\n", "My photos\n\npath,label\n1.png,bee\n0.png,ant\n"),
        ("0.png,ant\n1.png,bee\n", "path,label\n0.png,ant\n1.png,bee\n"),
        ("0.png,ant\n1.png,bee\n", "1.png,bee\n0.png,ant\n"),
    ],
)
def test_a_table_may_be_saved_in_another_way(before, after):
    old = reading(write(FLAT | {"l.csv": before}) / "l.csv", record := {})
    assert reading(write({"l.csv": after}) / "l.csv", record) == old


def test_new_classes_and_splits_are_read_like_the_old_ones():
    write(classes_in("train", 6))
    reading("d", record := {})
    write(classes_in("val", 3) | {"train/dog/0.png": picture(0)})
    found = reading("d", record)
    assert found["d", "train/dog/0.png"] == ("train", ("dog",))
    assert found["d", "val/ant/0.png"] == ("validation", ("ant",))

    write(classes_in("images", 6), "wrapped")
    reading("wrapped", record := {})
    write({"extra/0.png": picture(0), "images/dog/0.png": picture(0)}, "wrapped")
    assert reading("wrapped", record)["wrapped", "images/dog/0.png"] == ("train", ("dog",))


@pytest.mark.parametrize(
    ("data", "before"),
    [
        ("d", {}),
        ("d", {"l.csv": rows("path,kind", "{n}.png,", 12)}),
        ("d/l.csv", {"l.csv": rows("path,kind", "{n}.png,", 12)}),
    ],
)
def test_labels_may_come_later(data, before):
    write(FLAT | before)
    assert reading(data, record := {})["d", "1.png"] == ("train", ())
    write({"l.csv": rows("path,kind", "{n}.png,{name}", 12)})
    assert reading(data, record)["d", "1.png"] == ("train", ("bee",))


@pytest.mark.parametrize(
    ("table", "row", "words"),
    [
        ("path,a,b\n0.png,1,0\n1.png,0,1\n", "2.png,0,maybe\n", "line 4: 'b' is maybe"),
        ('path,label\n0.png,"[1, 0]"\n1.png,"[0, 1]"\n', '2.png,"[3, 5]"\n', "vectors of 0 and 1"),
    ],
)
def test_a_row_that_does_not_fit_the_layout_is_refused(table, row, words):
    reading(write(FLAT | {"l.csv": table}) / "l.csv", record := {})
    with pytest.raises(ConfigError, match=words):
        reading(write({"l.csv": table + row}) / "l.csv", record)


def labels(cache):
    opened = logitcache.Cache(cache)
    return {
        opened.keys[sample]: label
        for batch in opened.loader(0)
        for sample, label in zip(batch.samples.tolist(), batch.labels.tolist())
    }


@pytest.mark.parametrize("has_record", [True, False])
def test_a_cache_keeps_its_labels_when_its_data_grows(project, has_record):
    before = labels("cache")
    if not has_record:
        Local.read(Path("cache")).model_copy(update={"layout": None}).write(Path("cache"))
    for split in ("train", "test"):  # a new guess would leave out all that lies beside these
        shutil.copytree("val", f"data/{split}")
    assert labels("cache") == before
    result = cli("distill", "--student", "resnet10t", *STUDENT, "--epochs", "1")
    assert ("found by their content" in result.stderr) != has_record and result.json["top1"] is not None
    assert cli("save", "--append").json["samples"] == 37 + 12
    assert before.items() <= labels("cache").items()


def test_save_gives_an_earlier_cache_its_record_and_a_copy_keeps_it(project):
    folder = Path("cache")
    decided = Local.read(folder).layout
    Local.read(folder).model_copy(update={"layout": None}).write(folder)
    cli("save")
    assert decided and Local.read(folder).layout == decided
    cli("copy", "--output", "shared")
    assert Local.read(Path("shared")).layout == decided
    assert project.name.encode() not in Path("shared/local.msgpack").read_bytes()


def test_label_column_has_the_data_read_anew(project):
    before = labels("cache")
    Path("data/l.csv").write_text("path,label\n" + "".join(f"{key},red\n" for key in before))
    assert "l.csv is not used" in cli("check", "--no-teacher").stderr and labels("cache") == before
    assert "have a new label" in cli("save", "--set", "label_column=label").stderr
    assert len(set(labels("cache").values())) == 1


@pytest.mark.parametrize("change", ["tags", "split", "classes"])
def test_a_cache_with_no_record_keeps_its_labels_where_they_would_be_read_otherwise(project, capsys, change):
    paths = sorted(Path("data").glob("*/*.*"))
    Path("l.csv").write_text("path,kind\n" + "".join(f"{path},{path.parent.name}\n" for path in paths))
    cli("save", "--teacher", "teacher", "--data", "l.csv", "--cache", "new", "--epochs", "1")
    before = labels("new")
    Local.read(Path("new")).model_copy(update={"layout": None}).write(Path("new"))
    title, cells = {"tags": ("tags", ["a|b", "a"]), "split": ("split", "01"), "classes": ("label", "x")}[change]
    lines = [f"{path},{path.parent.name},{cells[n % len(cells)]}\n" for n, path in enumerate(paths)]
    Path("l.csv").write_text(f"path,kind,{title}\n" + "".join(lines))
    assert labels("new") == before and "found by their content" in capsys.readouterr().err
