"""The first row of a class map that defines the classes is a header, or a row like any other."""

import pytest

from logitcache import ConfigError
from logitcache.models.classes import matching

TEACHER = [matching.Outputs("teacher", 3, ["cat", "dog", "fox"])]


def test_a_misspelt_first_row_is_no_header(tmp_path):
    path, rest = tmp_path / "map.csv", "\nwild,fox\nhound,dog\n"
    path.write_text("mine,teacher's class" + rest)
    assert matching.plan([], TEACHER, "data", path).classes == ["hound", "wild"]
    path.write_text("pet,cta" + rest)
    with pytest.raises(ConfigError, match="pet,cta"):
        matching.plan([], TEACHER, "data", path)
    assert matching.plan([], TEACHER, "data", path, saved=["hound", "wild"]).classes == ["hound", "wild"]


@pytest.mark.parametrize("row", ["pet,", ",cat"])
def test_half_a_row_is_refused(tmp_path, row):
    (path := tmp_path / "map.csv").write_text(f"wild,fox\n{row}\nhound,dog\n")
    with pytest.raises(ConfigError, match="Complete it"):
        matching.plan([], TEACHER, "data", path)
