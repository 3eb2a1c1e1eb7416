"""Imports point one way, and the public surface stays as it is."""

import ast
import subprocess
import sys
from pathlib import Path

import logitcache

PACKAGE = Path(logitcache.__file__).parent
# Each may import only from those after it.
LAYERS = [
    "__main__",
    "cli",
    "stages",
    "reader",
    "report",
    "exporting",
    "training",
    "scoring",
    "models",
    "replay",
    "targets",
]
LAYERS += [
    "cache",
    "data",
    "runtime",
    "config",
    "text",
    "plugins",
    "files",
    "remote",
    "console",
    "errors",
    "__version__",
]


def test_imports_point_downwards():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = LAYERS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("logitcache"):
                used = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                assert all(LAYERS.index(name) >= own for name in used), f"{path} imports {used}"


def test_workers_and_the_store_need_no_torch():
    code = "import sys, logitcache.cache.writer, logitcache.replay.workers; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_export_exists():
    assert all(getattr(logitcache, name).__name__ == name for name in logitcache.__all__)
