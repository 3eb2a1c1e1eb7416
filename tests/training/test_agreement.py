"""Knowing how good a student is with no labels, and being told when its teacher is weak."""

import json
import shutil
from pathlib import Path

import pytest
from support import STUDENT, cli, log_lines, make_images

DISTILL = ["distill", "--student", "resnet10t", *STUDENT, "--output", "run", "--epochs", "4"]


@pytest.fixture
def unlabelled(project):
    make_images("mixed", 60, seed=2), make_images("more", 21, seed=3)
    for name in ("mixed", "more"):
        for path in list(Path(name).glob("*/*")):
            path.rename(Path(name, path.name))
    shutil.rmtree("cache")
    cli("save", "--teacher", "teacher", "--unlabelled", "mixed", "--epochs", "2")


def test_the_best_epoch_agrees_most_with_the_teacher(unlabelled):
    result = cli(*DISTILL, "--val", "more").json
    agreements = [line["agreement"] for line in log_lines("run", "validation")]
    assert (result["agreement"], result["agreement_on"], result["top1"]) == (max(agreements), "validation", None)
    assert agreements[result["best_epoch"] - 1] == max(agreements) > min(agreements)
    assert json.loads(Path("run/model/logitcache.json").read_text())["agreement"] == max(agreements)
    student, teacher = (
        {
            each["key"]: each["classes"][0]
            for each in cli("predict", "--model", model, "--data", "more").json["predictions"]
        }
        for model in ("run", "teacher")
    )
    assert result["agreement"] == pytest.approx(100 * sum(student[key] == teacher[key] for key in teacher) / 21)

    Path("teacher").rename("gone")
    assert cli(*DISTILL, "--val", "more", "--epochs", "5").json["agreement_on"] == "validation"
    assert "teacher must see them once" in cli(*DISTILL, "--val", "more", "--output", "new", status=2).stderr


@pytest.mark.parametrize("teacher_at_hand", [True, False])
def test_a_share_of_unlabelled_images_is_withheld(unlabelled, teacher_at_hand):
    if not teacher_at_hand:
        Path("teacher").rename("gone")
    result = cli(*DISTILL, "--val-fraction", "0.25", "--epochs", "10", "--set", "lr=0.02")
    assert ("stored, augmented views" in result.stderr) != teacher_at_hand
    assert result.json["agreement_on"] == "validation" and result.json["agreement"] > 70
    assert 35 < json.loads(Path("run/model/logitcache.json").read_text())["images"] < 55


def test_with_no_validation_nothing_is_withheld_and_the_last_epoch_is_kept(unlabelled):
    result = cli(*DISTILL).json
    assert (result["best_epoch"], result["agreement_on"]) == (4, "training")
    assert result["agreement"] == pytest.approx(log_lines("run")[-1]["agreement"])
    assert json.loads(Path("run/model/logitcache.json").read_text())["images"] == 60
