"""Users' text is matched in linear time. At this length a quadratic pattern takes many seconds."""

import contextlib
import time

import pytest

from logitcache import errors
from logitcache.config.data import DataConfig
from logitcache.data import splits
from logitcache.data.class_names import natural_order
from logitcache.data.layouts import containers, folder_tree
from logitcache.data.source import Notes
from logitcache.data.tables import label_columns
from logitcache.data.tables.table_files import Column, Table

LENGTH = 100_000
UNITS = ["x", "0", "a.", "ab:/c:", "ab://", "\\'", "a=", "_segmentation"]


def as_label(text):
    table = Table("t", [Column("label", [text, f"['{text}]", "b"])], 3)
    with contextlib.suppress(errors.ConfigError):
        label_columns.find_labels(table, DataConfig(), Notes())


READERS = [
    as_label,
    errors.without_secrets,
    lambda text: errors.without_secrets(f"ab:/{text}/@"),
    lambda text: errors.suggestion(text, [text[1:], "a"]),
    lambda text: natural_order([text]),
    splits.is_side_folder,
    lambda text: containers.is_part(text + "\n"),
    lambda text: folder_tree.are_classes([text, "a"]),
]


@pytest.mark.parametrize("unit", UNITS)
def test_a_long_run_that_fails_at_its_end(unit):
    started = time.process_time()
    for read in READERS:
        read(unit * (LENGTH // len(unit)) + "!")
    assert time.process_time() - started < 3


def test_a_cell_of_very_many_tags():
    started = time.process_time()
    as_label("|".join(f"t{n}" for n in range(LENGTH // 2)))
    assert time.process_time() - started < 3


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Not at https://me:pw@host/a?sig=1.", "Not at https://host/a."),
        ("s3://KEY:a/b@bucket/x or ftp://u:a@b@x/y", "s3://bucket/x or ftp://x/y"),
        ("http://host:80/a@b and 'https://h/my file?sig=1'", "http://host:80/a@b and 'https://h/my file'"),
    ],
)
def test_secrets_still_go(text, shown):
    assert errors.without_secrets(text) == shown
