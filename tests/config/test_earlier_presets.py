"""Caches and runs that began with a preset's earlier form go on with it, and new ones get today's."""

from pathlib import Path

import pytest
from support import STUDENT, cli

from logitcache.cache.manifest import Manifest
from logitcache.config import presets

EARLIER = presets.shipped()["small-folder"].parent / "earlier/small-folder.yaml"
NOTICE = "as an earlier version shipped it"


@pytest.mark.parametrize("first, scale", [(EARLIER, 0.35), ("small-folder", 0.6)], ids=["earlier", "today"])
def test_the_same_commands_go_on(project, first, scale):
    fresh = ["--set", "pretrained=false", *STUDENT]
    commands = [
        ["train", "--model", "resnet10t", *fresh, "--data", "data", "--output", "own"],
        ["save", "--teacher", "teacher", "--data", "data", "--cache", "new"],
        ["distill", "--student", "resnet10t", *fresh, "--cache", "new", "--output", "run"],
    ]
    for command in commands:
        assert NOTICE not in cli(*command, "-c", first, "--epochs", "3").stderr
        assert (NOTICE in cli(*command, "-c", "small-folder", "--epochs", "4").stderr) == (first == EARLIER)
    assert Manifest.read(Path("new")).recipe.scale[0] == scale
    assert (NOTICE in cli(*commands[2], "-c", "small-folder", "--epochs", "1", "--output", "other").stderr) == (
        first == EARLIER
    )
