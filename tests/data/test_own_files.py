"""The CSV files that we write read back as they were meant, and a model's answers never become labels by accident."""

import csv
import os
from pathlib import Path

import pytest
from data_support import ANIMALS, classes_in, counts, picture, pictures, rows, write
from support import cli

from logitcache.config.data import DataConfig
from logitcache.data import discovery, tags
from logitcache.report.guesses import HEADER as TO_LABEL
from logitcache.text import write_rows

pytestmark = pytest.mark.usefixtures("empty")

ODD = [
    "-5",
    "@home",
    "+1",
    "# 2",
    "#a",
    "=x",
    "'quoted",
    "'=y",
    '"q"',
    "a, b",
    "a;\nb;\nc",
    "c\rd",
    "e\r\nf",
    "é",
    "-1",
]
PREDICTED = ["path", "prediction", "confidence"]
REPORTS = {
    "predict": (PREDICTED, lambda path: [path, "cow", 0.5]),
    "predict, tags": (["path", "tags", *PREDICTED[1:]], lambda path: [path, "ant|cow", "cow", 0.5]),
    "eval": (["path", "label", *PREDICTED[1:]], lambda path: [path, "ant", "cow", 0.5]),
    "suspects": (["path", "label", "suggestion", "label_probability"], lambda path: [path, "ant", "cow", 0.5]),
    "to label": (TO_LABEL, lambda path: [path, "", "cow", 0.5, "bee", 0.4]),
}


@pytest.mark.parametrize("data", ["d", "d/list.csv"])
def test_odd_names_read_back(data):
    expected = {f"{name}.png": name for name in ODD} | {" space.png": "a", "\t.png": "a"}
    write({path: picture(0) for path in [*expected, "sub/-5.png"]})
    write_rows(Path("d/list.csv"), TO_LABEL, [[path, name, name, 0.5, name, 0.5] for path, name in expected.items()])
    with open("d/list.csv", newline="", encoding="utf-8") as file:
        cells = list(csv.reader(file))[1:]
    assert all(Path("d", row[0]).exists() for row in cells)
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for row in cells for cell in row)
    (listing,) = discovery.find(Path(data), DataConfig(task="single")).listings
    assert {key: label for key, label in zip(listing.keys, listing.labels) if label != "sub"} == expected


def test_a_name_that_is_not_utf8_reads_back():
    name = os.fsdecode(b"caf\xe9.png")
    write_rows(write({name: picture(0)}) / "list.csv", ["path", "label"], [[name, "ant"]])
    assert counts("d/list.csv") == (1, 1, 0)


@pytest.mark.parametrize("file", ["out.csv", "test.csv"])
@pytest.mark.parametrize("name", REPORTS)
def test_a_report_among_the_images_changes_nothing(name, file):
    header, row = REPORTS[name]
    sets = {
        "folders": (classes_in(".", 12), 12),
        "table": (pictures("{n}.png", 12) | {"z.csv": rows("path,label", "{n}.png,{name}", 12)}, 12),
    }
    if "ant" not in row(""):
        sets["bare"] = pictures("{n}.png", 12), 0
    for top, (files, labelled) in sets.items():
        paths = [path for path in files if path.endswith(".png")][:6]
        write_rows(write(files, top) / file, header, [row(path) for path in paths])
        assert counts(top) == (12, labelled, 0)


def test_a_list_that_is_filled_in_later_adds_to_the_other_labels():
    def to_label(filled):
        lines = [[f"{n}.png", ANIMALS[n % 3] if n in filled else "", "cow", 0.5, "bee", 0.4] for n in range(2, 12)]
        write_rows(Path("d/next.csv"), TO_LABEL, lines)

    write(pictures("{n}.png", 12) | {"z.csv": rows("path,label", "{n}.png,{name}", 4)})
    to_label(())
    discovery.listings_of(Path("d"), [], records=(records := {}))
    to_label((4, 6, 7))
    assert counts("d") == (12, 7, 0)
    assert sum(map(bool, discovery.list_training(Path("d"), records=records)[0].labels)) == 7


def test_the_folder_of_a_half_filled_list_is_no_class():
    lines = [[f"holiday/{n}.png", ANIMALS[n] if n < 3 else "", "cow", 0.5, "bee", 0.4] for n in range(12)]
    write_rows(write(pictures("holiday/{n}.png", 12)) / "next.csv", TO_LABEL, lines)
    assert counts("d") == (12, 3, 0)


def test_answers_are_labels_for_one_who_names_them():
    write(pictures("{n}.png", 12) | {"out.csv": rows(",".join(PREDICTED), "{n}.png,{name},0.5", 12)})
    assert counts("d", label_column="prediction") == counts("d/out.csv") == (12, 12, 0)


def test_predict_writes_into_the_folder_that_it_reads(project):
    for name in ("one", "two"):
        assert cli("predict", "--model", "teacher", "--data", "val", "--output", f"val/{name}.csv").json["images"] == 12


@pytest.mark.parametrize("classes", [["a|b", "c", "d"], ["red fox", "grey fox", "red kite"], ['a, "b"', "c;é", "[d]"]])
@pytest.mark.parametrize("most", [1, 2])
def test_tags_read_back_whatever_they_are_called(classes, most):
    given = {f"d/{n}.png": classes[n % 3 :][:most] if n else [] for n in range(7)}
    write({f"{n}.png": picture(n) for n in range(7)})
    cell = tags.cell_writer(classes)
    write_rows(Path("a.csv"), ["path", "tags", *PREDICTED[1:]], [[p, cell(own), "c", 0.5] for p, own in given.items()])
    (listing,) = discovery.find(Path("a.csv"), DataConfig(label_column="tags", task="multilabel")).listings
    assert dict(zip(listing.keys, listing.labels)) == {path: tags.Tags.of(own) for path, own in given.items()}
