"""A multi-label cache of format 2 and its teacher open, replay the same views and give the same tags.

`python tests/test_tag_fixture.py` made the fixture, which is never changed.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import torch
from support import STUDENT, cli
from tag_support import make_tagged

import logitcache
from logitcache.cache.local import Local

FIXTURE = Path(__file__).with_name("fixtures") / "multilabel"


def replayed():
    cache = logitcache.Cache()
    (batch,) = cache.loader(1, img_size=16)
    predictions = cli("predict", "--model", "teacher", "--data", "data").json["predictions"]
    facts = {"images": batch.images, "targets": batch.soft_targets(2), "labels": batch.labels}
    return {**facts, **vars(cache.records(1)), "tags": ["|".join(sorted(each["tags"])) for each in predictions]}


def test_the_multi_label_cache_is_whole_and_replays_the_same_views(empty):
    shutil.copytree(FIXTURE, empty, dirs_exist_ok=True)
    assert cli("check", "--all").json["views"] == 2 * 20
    now, then = replayed(), dict(np.load("expected.npz"))
    assert np.abs(now["images"].numpy().astype(int) - then.pop("images")).mean() < 1  # rounding, on another machine
    for name in ("targets", "probs", "log_tail"):
        np.testing.assert_allclose(now[name], then.pop(name), atol=1e-5, rtol=1e-3)
    for name, values in then.items():
        np.testing.assert_array_equal(now[name], values)
    assert cli("save", "--epochs", "3").json["new_records"] == 20
    shutil.rmtree("data")  # the sample lists hold the tags too
    assert cli("inspect").json["labelled"] == 20


if __name__ == "__main__":
    FIXTURE.mkdir()
    os.chdir(FIXTURE)
    torch.set_num_threads(1)
    make_tagged("data", 16)
    training = ["--data", "data", "--val", "data", "--epochs", "40", "--set", "val_every=40", "--set", "lr=0.02"]
    cli("train", "--model", "resnet10t", *STUDENT, *training, "--output", "run")
    shutil.move("run/model", "teacher")
    shutil.rmtree("run")
    cli("save", "--teacher", "teacher", "--data", "data", "--epochs", "2", "--topk", "2")
    make_tagged("data/more", 4, seed=1)
    cli("save", "--append")
    np.savez_compressed("expected.npz", **replayed())
    local = Local.read(Path("cache"))  # without the paths of the machine that made it
    for place in (local.data, local.teachers[0].place):
        place.absolute = place.relative
    local.write(Path("cache"))
