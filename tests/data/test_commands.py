"""What the commands do with the data's settings, and what they say about it."""

import os
from pathlib import Path

import pytest
from support import STUDENT, cli, flip_bit, kinds

import logitcache

DISTILL = ["distill", "--student", "resnet10t", *STUDENT, "--epochs", "1"]


def test_a_cache_remembers_how_its_list_is_read(project):
    Path("val").rename("data/more")
    lines = [f"{path.stem},me,{path.parent.name},train" for path in Path("data").glob("*/*.*")]
    lines += [f"{path.stem},you,{path.parent.name},val" for path in Path("data/more").glob("*/*")]
    Path("lists").mkdir()
    Path("lists/all.csv").write_text("\n".join(["id,rater,colour,split", *lines]))
    given = ["--data", "lists/all.csv", "--set", "label_column=colour", "--set", "image_root=data"]
    understood = "train: 37 images, 3 classes (blue, green, red) by the column 'colour'"
    results = [
        cli("plan", "--teacher", "teacher", *given),
        cli("save", "--teacher", "teacher", "--cache", "new", "--epochs", "1", *given),
        cli("save", "--cache", "new", "--epochs", "2"),
        cli("check", "--cache", "new"),
        cli("inspect", "--cache", "new", "--suspects", "s.csv"),
        cli(*DISTILL, "--cache", "new"),
        cli("train", "--model", "resnet10t", *STUDENT, "--epochs", "1", *given),
        cli("eval", "--model", "teacher", *given),
    ]
    assert [result.stderr.count(understood) for result in results] == [1] * len(results)
    assert all(result.json["top1"] is not None for result in results[-3:]) and results[-1].json["images"] == 12
    assert "label_column=colour" in results[0].json["command"]


def test_renamed_classes_are_known_by_their_images(project):
    before = next(iter(logitcache.Cache().loader(0))).labels
    for folder in ("data", "val"):
        for old, new in {"blue": "navy", "green": "olive", "red": "crimson"}.items():
            Path(folder, old).rename(Path(folder, new))
    assert (next(iter(logitcache.Cache().loader(0))).labels == before).all()
    result = cli(*DISTILL, "--val", "val")
    assert "red is now crimson" in result.stderr and "in order" not in result.stderr
    scored = cli("eval", "--model", result.json["model"], "--data", "val")
    assert "in order" not in scored.stderr and scored.json["recall"] == result.json["recall"]


@pytest.mark.parametrize("url", ["s3://bucket/x", Path("gs://bucket/x")])
def test_a_url_is_refused_as_output(empty, url):
    with pytest.raises(logitcache.ConfigError, match="URL"):
        logitcache.distill(logitcache.DistillConfig(student="resnet10t", output=url))
    assert not os.listdir()


def test_plan_counts_what_save_stores(project):
    Path("data/red/empty.jpg").touch()
    given = ["--teacher", "teacher", "--data", "data", "--set", "val_fraction=0.3"]
    planned = cli("plan", *given).json["images"]
    assert planned == cli("save", *given, "--cache", "new", "--epochs", "0").json["samples"] < 37


def test_check_says_what_it_did_not_hash(project, monkeypatch):
    assert cli("check", "--no-teacher").json["unverified"] == []
    monkeypatch.setattr("logitcache.data.locate.HASH_ALL_FILES", 0)
    result = cli("check", "--no-teacher", "--set", "views=1").json
    assert result["ok"] and "--all" in result["unverified"][0] and "37 images" in result["unverified"][0]
    assert cli("check", "--no-teacher", "--all").json["unverified"] == []
    flip_bit("data/red/0-2.jpg")
    assert "changed_image" in kinds("--no-teacher", "--all")


def test_a_list_that_lies_elsewhere_labels_the_piles_own_images_once(project):
    Path("notes").mkdir()
    rows = [f"../{path},{path.parent.name}" for path in sorted(Path("data").glob("*/*"))[::3]]
    Path("notes/labels.csv").write_text("\n".join(["path,label", *rows]))
    both = ["--data", "notes/labels.csv", "--unlabelled", "data", "--cache", "new", "--epochs", 0]
    assert cli("save", "--teacher", "teacher", *both).json["samples"] == 37
