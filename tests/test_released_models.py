"""Models, exported files and a half-finished `train` run of version 0.2.0 give what they gave then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import CLASSES, cli, log_lines

from logitcache.cache.manifest import Manifest

MODELS = ["probe", "pruned", "float.onnx", "int8.onnx"]
# Small steps and no BatchNorm, so that another processor's rounding does not grow.
NETWORK = {"channels": [4, 4, 4, 4], "stem_width": 4, "norm_layer": "groupnorm1"}
TRAIN = ["train", "-c", "gentle", "--val-fraction", "0.2", "--data", "data", "--model", "resnet10t", "--epochs", "3"]
TRAIN += ["--img-size", "16", "-b", "8", "--set", f"model_kwargs={json.dumps(NETWORK)}"]
TRAIN += ["--set", "opt=sgd", "--set", "lr=0.02", "--set", "log_every=1"]


def predictions(model):
    """Each image's probabilities, in the order of the classes."""
    found = cli("predict", "--model", model, "--data", "data", "--topk", 3).json["predictions"]
    return {each["key"]: [each["probabilities"][each["classes"].index(name)] for name in CLASSES] for each in found}


@pytest.fixture
def expected(empty):
    shutil.copytree(Path(__file__).parent / "fixtures/models-0.2.0", empty, dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("model", MODELS)
def test_a_model_gives_the_same_probabilities(expected, model):
    if model.endswith(".onnx"):
        pytest.importorskip("onnxruntime")
    now, then = predictions(model), expected[model]
    assert list(now) == list(then)
    # Processors differ in how their int8 kernels round.
    np.testing.assert_allclose(list(now.values()), list(then.values()), atol=0.03 if "int8" in model else 1e-4)


def test_a_run_resumes_and_hands_its_recipe_and_its_share_to_save(expected):
    assert "Resuming run at step 4" in cli(*TRAIN, "--output", "run").stderr
    losses = [line["loss"] for line in log_lines("run")]
    assert losses[:7] == pytest.approx(expected["losses"][:7], rel=2e-3)
    assert losses == pytest.approx(expected["losses"], rel=1e-2)  # another torch's rounding grows with each step
    cli("save", "--teacher", "run", "--data", "data", "--epochs", 1, "--set", "trust_teacher=true")
    cache = cli("inspect").json
    assert cache["recipe"] == expected["cache"]["recipe"]
    assert cache["samples"] == expected["cache"]["samples"] < 30
    assert Manifest.read(Path("cache")).val_fraction == 0.2
