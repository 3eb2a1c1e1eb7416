"""Data as people keep it."""

import builtins
import errno
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image
from support import CLASSES, STUDENT, assert_same_cache, cli, make_images, make_teacher

import logitcache
from logitcache.data import discovery, listing
from logitcache.data.class_names import natural_order

SAVE = ["save", "--teacher", "teacher", "--cache", "new", "--topk", "2", "--epochs", "5"]


def test_a_messy_folder(project):
    good = Path("data/red/0-2.jpg").read_bytes()
    odd = [
        "UPPER.JPG",
        "deep/er/x.jpeg",
        "really a jpeg.png",
        "né 猫\n'\".jpg",
        os.fsdecode(b"\xff\xfe.jpg"),
        "a\\b.jpg",
    ]
    junk = [".hidden/a.jpg", "._a.jpg", "__MACOSX/a.jpg", "Thumbs.db", "notes.txt", "more.TXT", "README"]
    for name in odd + junk:
        Path("data/red", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data/red", name).write_bytes(good)
    Image.new("RGB", (1, 1), "red").save("data/red/dot.png")
    Image.new("RGB", (20_000, 1), "red").save("data/red/line.png")
    Path("data/red/empty.jpg").touch()
    Path("data/red/cut.jpg").write_bytes(good[:-300])
    Path("data/red/dangling.jpg").symlink_to("nowhere")
    os.mkfifo("data/red/pipe.jpg")
    Path("data/red/loop").symlink_to("..")
    Path("data/red/self").symlink_to("self")
    Path("data/green").rename("greens")
    Path("data/green").symlink_to("../greens")
    Path("data/.ipynb_checkpoints").mkdir()
    assert "red/cut.jpg" in cli(*SAVE, "--data", "data", "--strict", status=1).stderr
    result = cli(*SAVE, "--data", "data")
    assert result.json["skipped"] == ["red/cut.jpg", "red/dangling.jpg", "red/empty.jpg"] and "2 .txt" in result.stderr
    cache = logitcache.Cache("new")
    assert cache.classes == CLASSES and len(cache.keys) == 37 + 8 and {f"red/{name}" for name in odd} < set(cache.keys)
    checked = cli("check", "--cache", "new", "--all")
    assert checked.json["ok"] and "new file" not in checked.stderr
    assert cli("eval", "--model", "teacher", "--data", "data", "--predictions", "p.csv").json["images"] == 45


def test_names_do_not_change_the_cache(project):
    for n, path in enumerate(sorted(Path("data").glob("*/*"), reverse=True)):
        path.rename(path.with_name(f"{n}.jpg"))
    cli(*SAVE, "--data", "data")
    assert_same_cache("cache", "new")


def test_io_errors_are_retried_and_then_stop(project, monkeypatch):
    def flaky(path, *arguments, **keywords):
        if str(path).endswith("0-2.jpg") and failures:
            raise OSError(failures.pop(), "Input/output error")
        return real(path, *arguments, **keywords)

    real, failures = builtins.open, [errno.EIO] * 9
    monkeypatch.setattr(builtins, "open", flaky)
    monkeypatch.setattr(listing, "RETRY_SECONDS", (0, 0))
    assert "0-2.jpg: Input/output error" in cli(*SAVE, "--data", "data", status=1).stderr
    failures[:] = [errno.EIO] * 2
    assert cli(*SAVE, "--data", "data").json["samples"] == 37


@pytest.mark.parametrize("leave_folder", [False, True])
def test_a_missing_validation_class_shifts_nothing(project, leave_folder):
    shutil.rmtree("val/blue")
    if leave_folder:
        Path("val/blue").mkdir()
    make_images("val", 2, seed=9, classes=["aqua"])
    result = cli("eval", "--model", "teacher", "--data", "val" if leave_folder else project / "val")
    assert result.json["recall"] == {"green": 100, "red": 100} and "aqua" in result.stderr


def test_numeric_names_mean_the_same_class_everywhere(empty):
    assert natural_order(["10", "2", "01", "1", "b10", "B9"]) == ["01", "2", "10", "B9", "b10"]
    make_images("data/train", 12, classes=["1", "10", "2"])
    make_images("data/val", 6, seed=1, classes=["001", "010", "002"])
    make_teacher("teacher", ["1", "10", "2"], trained=True)
    assert (
        cli("save", "--teacher", "teacher", "--data", "data", "--epochs", "2", "-c", "gentle").json["teacher_top1"] > 85
    )
    assert logitcache.Cache().classes == ["1", "2", "10"]
    assert cli("eval", "--model", "teacher", "--data", "data").json["top1"] == 100
    assert set(cli("distill", "--student", "resnet10t", *STUDENT).json["recall"]) == {"1", "2", "10"}


def test_a_class_called_train_is_no_split(empty):
    make_images("data", 4, classes=["car", "train"])
    assert set(discovery.find(Path("data")).listings[0].labels) == {"car", "train"}


def test_images_in_both_training_and_validation_are_not_scored(project):
    shutil.copy("data/red/0-2.jpg", "val/red/twin.jpg")
    for command in (["distill", "--student", "resnet10t"], ["train", "--model", "resnet10t", "--data", "data"]):
        said = cli(*command, *STUDENT, "--epochs", "1", "--val", "val").stderr
        assert "Leaving 1 of 13 images out of the score" in said and "twin.jpg" in said


def test_a_list_is_the_same_data_as_its_folder(project):
    Path("list.csv").write_text("".join(f"{path},{path.parent.name}\n" for path in Path("data").glob("*/*")))
    cli(*SAVE, "--data", "list.csv")
    assert_same_cache("cache", "new")
    assert cli("check", "--data", "list.csv").json["ok"]


@pytest.mark.parametrize(
    "content",
    [
        b"a/1.jpg,cat\nb/2 x.png,7\nc.jpg\n",
        b"\xef\xbb\xbfpath;label\r\na\\1.jpg;cat\r\n;\r\n\r\nb\\2 x.png;7\r\nc.jpg;\r\n",
        "My photos, 2024\n\nLabel\tnote\tFile name\ncat\tx, y\t./a/1.jpg\n7\t\tb/2 x.png\n\t\tc.jpg".encode("utf-16"),
        b'sep=;\r"a/1.jpg"; "cat";;\r# a comment\rb/2 x.png ;7 \rc.jpg\ra/1.jpg;cat\r',
    ],
)
def test_lists_as_spreadsheets_write_them(empty, content):
    Path("list.csv").write_bytes(content)
    found = discovery.find(Path("list.csv")).listings[0]
    assert (found.keys, found.labels) == (["a/1.jpg", "b/2 x.png", "c.jpg"], ["cat", "7", None])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "names no image"),
        (b"a.jpg,caf\xe9\n", "UTF-8"),
        pytest.param(
            b"a.jpg,cat\na.jpg,dog\n" + b"".join(b"%d.jpg,cat\n" % n for n in range(30)), "lines 1 and 2", id="slip"
        ),
        (b"a.jpg,cat,3\nb.jpg,dog,4\n", "header"),
        (b"path,label\na.jpg,big, black cat\n", "line 2"),
        (b'a.jpg,"cat\nb.jpg,dog\n', "quote"),
        (b"a.jpg,cat\ntotal,1\n", "line 2"),
    ],
)
def test_bad_lists_name_the_cause(empty, content, words):
    Path("list.csv").write_bytes(content)
    with pytest.raises(logitcache.ConfigError, match=words):
        discovery.find(Path("list.csv")).listings[0]


@pytest.mark.parametrize("extra", [["ant", "bee", "cow"], ["0"]])
def test_unknown_validation_classes_are_never_guessed(project, extra):
    make_images("val", 3, seed=9, classes=extra)
    result = cli("distill", "--student", "resnet10t", *STUDENT, "--val", "val", "--epochs", "1")
    assert "3 validation image(s) are not scored" in result.stderr
