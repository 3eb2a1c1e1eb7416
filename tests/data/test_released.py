"""Caches that version 0.1.0 wrote from data that it misread. expected.json holds what that version's loader gave."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import STUDENT, cli

import logitcache

FIXTURES = Path(__file__).with_name("misread_by_release")
HELD_OUT = {"folders": 3, "list": 3, "shards": 0, "zip": 3}


@pytest.mark.parametrize("name", HELD_OUT)
def test_every_sample_and_label_is_found(empty, capsys, name):
    shutil.copytree(FIXTURES, "copy")
    cache = logitcache.Cache(f"copy/{name}-cache")
    (batch,) = cache.loader(0)
    order = torch.argsort(batch.samples)
    expected = json.loads(Path("copy/expected.json").read_text())[name]
    assert dict(zip(cache.keys, batch.labels[order].tolist())) == expected
    said = capsys.readouterr().err
    warning = f"{HELD_OUT[name]} of the cache's {len(expected)} images are validation or test images"
    assert (warning in said) if HELD_OUT[name] else ("warning" not in said)
    assert "moved" not in said and "new label" not in said
    assert cli("check", "--cache", f"copy/{name}-cache", "--no-teacher", "--all").json["ok"]


def test_images_that_were_trained_on_are_not_scored(empty):
    shutil.copytree(FIXTURES, "copy")
    result = cli("distill", "--student", "resnet10t", *STUDENT, "--cache", "copy/list-cache", "--epochs", "1")
    assert result.json["top1"] is None and "validation or test images" in result.stderr


class Brightest(torch.nn.Module):
    """The teacher of these caches."""

    def forward(self, images):
        return 9 * images.mean((2, 3))


def test_save_extends_such_a_cache(empty, capsys):
    shutil.copytree(FIXTURES, "copy")
    teacher = logitcache.Teacher(Brightest(), size=16, mean=[0] * 3, std=[1] * 3, classes=["ant", "bee", "cow"])
    result = logitcache.save(logitcache.SaveConfig(teacher=teacher, cache="copy/list-cache", epochs=2, append=True))
    assert (result.samples, result.new_records) == (9, 9) and "3 of the cache's 9 images" in capsys.readouterr().err
    assert logitcache.check(logitcache.CheckConfig(cache="copy/list-cache", teacher=teacher)).ok


def class_names(run):
    return json.loads(Path(run, "model/config.json").read_text())["label_names"]


def test_a_run_on_misread_data_is_refused_and_a_new_one_reads_it_rightly(empty):
    """That version ran this command for one epoch, and took Training and Testing for the classes."""
    shutil.copytree(FIXTURES, "copy")
    command = ["train", "--model", "resnet10t", *STUDENT, "--data", "copy/folders"]
    assert "0.1.0 misread it" in cli(*command, "--output", "copy/folders-run", "--epochs", "2", status=2).stderr
    for epochs in "12":
        assert "validation or test" not in cli(*command, "--output", "new", "--epochs", epochs).stderr
    assert class_names("new") == ["ant", "bee", "cow"]
