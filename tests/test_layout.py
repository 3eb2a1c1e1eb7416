"""Imports point one way, and the public surface stays as it is."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import logitcache

PACKAGE = Path(logitcache.__file__).parent
FLOAT_FILE = str(Path(__file__).parent / "fixtures/models-0.2.0/float.onnx")
# Each may import only from those after it.
LAYERS = [
    "__main__",
    "cli",
    "stages",
    "reader",
    "recording",
    "report",
    "exporting",
    "training",
    "scoring",
    "models",
    "replay",
    "migrations",
    "targets",
]
LAYERS += [
    "cache",
    "data",
    "runtime",
    "config",
    "outputs",
    "public",
    "text",
    "plugins",
    "files",
    "remote",
    "console",
    "errors",
    "late",
    "__version__",
]


def test_imports_point_downwards():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = LAYERS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("logitcache"):
                used = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                assert all(LAYERS.index(name) >= own for name in used), f"{path} imports {used}"


def imported_by(path, modules):
    """The project's modules that a file imports, within functions too. Imports for type checkers alone do not count."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body = []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module in modules:
            yield from (
                name if (name := f"{node.module}.{each.name}") in modules else node.module for each in node.names
            )


def test_no_files_import_each_other():
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    modules = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {name: set(imported_by(path, modules)) - {name} for name, path in modules.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)  # it raises at a circle


def test_workers_and_the_store_need_no_torch():
    code = "import sys, logitcache.cache.writer, logitcache.replay.workers; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_export_exists():
    assert all(getattr(logitcache, name).__name__ == name for name in logitcache.__all__)


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["save", "--teacher", "teacher", "--data", "mistyped"], "torch"),
        (["distill", "--student", "resnet18", "--cache", "mistyped"], "torch"),
        (["inspect"], "torch"),
        (["check", "--no-teacher"], "torch"),
        (["predict", "--model", FLOAT_FILE, "--data", "val"], "torch"),
    ],
)
def test_a_command_imports_only_what_it_needs(project, arguments, unwanted):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "logitcache", *arguments], capture_output=True)
    assert done.returncode == (2 if "mistyped" in arguments else 0)
    assert b"| logitcache.cli\n" in done.stderr and f" {unwanted}.".encode() not in done.stderr


@pytest.mark.slow
def test_save_imports_timm_only_for_a_model_that_needs_it():
    code = "import sys, logitcache.stages.save; sys.exit('timm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
