"""The .tflite files of version 0.2.0, with the channels first and one output, give what they gave then.

That version exported them from fixtures/models-0.2.0/pruned, the second with `--int8 --data data --set max_loss=100`.
"""

import json
import shutil
from pathlib import Path

import pytest
from support import cli

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("name", ["float.tflite", "int8.tflite"])
def test_a_file_gives_the_same_probabilities(empty, name):
    pytest.importorskip("ai_edge_litert")
    shutil.copytree(FIXTURES / "models-0.2.0/data", "data")
    then = json.loads((FIXTURES / "tflite-0.2.0/expected.json").read_text())[name]
    found = cli("predict", "--model", FIXTURES / "tflite-0.2.0" / name, "--data", "data", "--topk", 3).json
    now = {each["key"]: dict(zip(each["classes"], each["probabilities"])) for each in found["predictions"]}
    assert list(now) == list(then)
    for key, probabilities in then.items():
        # Processors differ in how their int8 kernels round.
        assert now[key] == pytest.approx(probabilities, abs=0.03 if "int8" in name else 1e-4)
