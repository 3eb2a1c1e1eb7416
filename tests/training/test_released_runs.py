"""Runs that version 0.1.0 left half done, with transforms and extra objectives, go on as they would have then.

That version ran each `command` on the format 1 fixture's cache, with views_per_decode=2: once to the end, for
`losses.json`, and once until a signal stopped it after three steps.
"""

import json
import shutil
from pathlib import Path

import pytest
from support import STUDENT, cli, log_lines

RUNS = Path(__file__).with_name("released_runs")
SETTINGS = {
    "dbb": ["-c", "dbb", "-c", "auxiliary", "--set", "extra_objectives.moco={queue: 8, width: 4, momentum: 0.5}"],
    "sandwich": ["-c", "sandwich", "-c", "embeddings", "--set", "opt=adam", "--set", "model_ema_decay=0.5"],
}


def command(name):
    return ["distill", "--student", "resnet10t", *STUDENT, "--epochs", "3", "--set", "log_every=1", *SETTINGS[name]]


@pytest.mark.parametrize("name", SETTINGS)
def test_a_released_run_resumes_with_its_order_and_its_weight_decay(empty, name):
    shutil.copytree(RUNS.parents[1] / "fixtures/format-1", ".", dirs_exist_ok=True)
    shutil.copytree(RUNS / name, name)
    assert f"Resuming {name} at step 3" in cli(*command(name), "--output", name).stderr
    expected = json.loads((RUNS / name / "losses.json").read_text())
    assert [line["loss"] for line in log_lines(name)] == pytest.approx(expected[3:], rel=2e-3)
    assert "weight_decay: 0.05" in Path(name, "config.yaml").read_text()
