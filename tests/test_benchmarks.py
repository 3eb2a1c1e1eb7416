"""The benchmarks still fit the code. Nothing here is timed."""

import importlib
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def test_every_benchmark_imports(benchmark_module):
    assert all(benchmark_module(path.stem).__doc__ for path in BENCHMARKS.glob("*.py"))


def test_the_loader_benchmark_gets_its_batches(project, benchmark_module):
    batches = benchmark_module("loading").ours(Path("data"), 32, project, 4, True, 8)
    assert next(batches).images.shape == (8, 3, 32, 32)


def test_a_step_dispatches_few_operators_outside_its_graphs(project, benchmark_module):
    settings = {
        "student": "test_resnet",
        "pretrained": False,
        "batch_size": 8,
        "model_ema_decay": 0.9,
        "drop_path_ramp": True,
    }
    assert 3 < benchmark_module("host").operators_per_step(Path("cache"), Path("run"), 1, **settings) < 30
