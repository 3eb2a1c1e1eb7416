"""Photos get deleted and added, and `save` carries on."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import STUDENT, cli, everything_in, kinds, make_images, plain_timm

import logitcache

DISTILL = ["distill", "--student", "resnet10t", *STUDENT]


@pytest.fixture
def deleted(project):
    path = sorted(Path("data/red").iterdir())[0]
    shutil.move(path, "kept")
    return path


def served(epoch):
    """The keys that the epoch's views show, after checking each target against the teacher."""
    cache, shown = logitcache.Cache(), set()
    loader = cache.loader(epoch, 8)
    batches = list(loader)
    assert len(batches) == len(loader)
    for batch in batches:
        best = plain_timm("teacher", batch.images).max(1).values
        torch.testing.assert_close(batch.soft_targets().max(1).values, best, atol=2e-3, rtol=0)
        shown |= {cache.keys[n] for n in [*batch.samples, *batch.partners]}
    return shown


def test_more_epochs_leave_out_the_views_of_a_deleted_photo(deleted):
    key = f"red/{deleted.name}"
    assert "--skip-changed" in cli("save", "--epochs", "7", status=3).stderr
    result = cli("save", "--epochs", "7", "--skip-changed").json
    assert result["epochs"] == 7 and 2 * 34 <= result["new_records"] <= 2 * 36
    assert key not in served(0) | served(6) and len(served(6)) >= 34
    assert set(kinds("--all")) == {"missing_image"}
    assert cli(*DISTILL, "--skip-changed", "--epochs", "7").json["epochs"] == 7

    # Once it is back, its first five epochs serve again. The last two still have no target for it.
    shutil.move("kept", deleted)
    assert key in served(0) and key not in served(6)
    assert cli("check", "--all").json["views"] == 185 + result["new_records"]
    assert cli(*DISTILL, "--output", "again", "--epochs", "7").json["epochs"] == 7
    assert cli("inspect", "--html", "report.html").json["epochs"] == 7
    cache = logitcache.Cache()
    empty = np.flatnonzero(~cache.records(6).probs.any(1))
    assert cache.keys.index(key) in empty and len(empty) <= 3
    with pytest.raises(logitcache.CacheError, match=r"Cache\.loader"):
        cache.dataset()


def test_a_gap_is_never_served_even_if_its_marker_is_lost(deleted):
    cli("save", "--epochs", "6", "--skip-changed")
    shutil.move("kept", deleted)
    Path("cache/shards/gaps").unlink()
    with pytest.raises(logitcache.CacheError, match="has no target"):
        served(5)


def test_a_refused_append_changes_nothing_and_skip_changed_does_both(deleted):
    make_images("data", 3, seed=5)
    before = everything_in("cache")
    assert "--skip-changed" in cli("save", "--append", "--epochs", "6", status=3).stderr
    assert "block_epochs" in cli("save", "--append", "--set", "views_per_decode=8", status=2).stderr
    assert everything_in("cache") == before
    result = cli("save", "--append", "--epochs", "6", "--skip-changed").json
    assert (result["samples"], result["epochs"]) == (40, 6) and len(served(5)) >= 37


@pytest.mark.parametrize("setting", ["views_per_decode=8", "backend=onnx"])
def test_a_refused_first_save_leaves_no_folder(project, setting):
    command = ["save", "--teacher", "teacher", "--data", "data", "--cache", "new", "--set", "precision=bf16"]
    cli(*command, "--set", setting, status=2)
    assert not Path("new").exists()
