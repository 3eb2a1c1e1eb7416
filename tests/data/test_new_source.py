"""The manual's source works as one new file in a copy of the package."""

import contextlib
import re
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

import logitcache

USE = """
import logitcache as lc
assert "copy" in lc.__file__
shared = {"cache": "new", "workers": 1, "threads": 1, "device": "cpu"}
assert lc.save(lc.SaveConfig(teacher="teacher", data="pets.sqlite", epochs=1, **shared)).samples == 37
assert lc.check(lc.CheckConfig(**shared)).ok
result = lc.evaluate(lc.EvalConfig(model="teacher", data="pets.sqlite", device="cpu"))
assert (result.images, result.top1) == (12, 100)

import pytest, sqlite3
for change, words in (("split = 'holdout'", "split 'holdout'"), ("split = 'train', name = 'a'", "a more than once")):
    with sqlite3.connect("pets.sqlite") as database:
        database.execute(f"UPDATE images SET {change} WHERE rowid < 3")
    with pytest.raises(lc.ConfigError, match=words):
        lc.evaluate(lc.EvalConfig(model="teacher", data="pets.sqlite", device="cpu"))
"""


@pytest.mark.slow
def test_the_manuals_source(project):
    package = Path(logitcache.__file__).parent
    page = (Path(__file__).parents[2] / "docs/data.md").read_text().partition("## Adding a source")[2]
    shutil.copytree(package, "copy/logitcache")
    Path("copy/logitcache/data/sources/sqlite.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    with contextlib.closing(sqlite3.connect("pets.sqlite")) as database, database:
        database.execute("CREATE TABLE images(name, label, split, data)")
        for folder, split in (("data", "train"), ("val", "val")):
            rows = [(path.name, path.parent.name, split, path.read_bytes()) for path in Path(folder).glob("*/*")]
            database.executemany("INSERT INTO images VALUES (?, ?, ?, ?)", rows)
    code = f"import sys; sys.path.insert(0, {str(project / 'copy')!r})\n{USE}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "validation: 12 images in pets.sqlite, 3 classes (blue, green, red)" in done.stderr
