"""Lists of images: which column names the image, which the label, and which the split."""

import json
from pathlib import Path

import pytest
from data_support import ANIMALS, counts, pictures, rows, write

from logitcache import ConfigError
from logitcache.data import discovery
from logitcache.data.class_names import canonical

NUMBERS = ["0", "1", "2"]


@pytest.fixture(autouse=True)
def images(empty):
    write(pictures("train_images/{n}.png", 12) | pictures("test_images/{n}.png", 3))


def held(title, training, other):
    lines = [f"train_images/{n}.png,{ANIMALS[n % 3]},{training if n < 9 else other}" for n in range(12)]
    return "\n".join([f"path,label,{title}", *lines])


WHOLE = (12, 12, 0)
LISTS = {
    "ids": ("train.csv", rows("id,species", "{n},{name}", 12), WHOLE),
    "padded ids and an index": ("train.csv", rows(",code,label", "9{n},00{n},{name}", 12), WHOLE),
    "bare names": ("train.tsv", rows("", "{n}.png\t{name}", 12), WHOLE),
    "row numbers too": ("l.txt", rows("", "{n} train_images/{n}.png {name}", 12), WHOLE),
    "only row numbers": ("l.txt", rows("", "{n} train_images/{n}.png", 12), (12, 0, 0)),
    "only a score": ("l.csv", rows("path,score", "train_images/{n}.png,0.{k}5", 12), (12, 0, 0)),
    "number and name": ("l.csv", rows("file,width,code,animal", "train_images/{n}.png,16,{k},{name}", 12), WHOLE),
    "split": ("l.csv", held("split", "Training", "dev"), (9, 9, 3)),
    "split by its values": ("l.csv", held("Usage", "Training", "PublicTest"), (9, 9, 3)),
    "split as a flag": ("l.csv", held("is_valid", "False", "True"), (9, 9, 3)),
    "training as a flag": ("l.csv", held("is_training_image", "1", "0"), (9, 9, 3)),
    "another split": ("l.csv", held("split", "train", "extra"), (9, 9, 0)),
    "another split, untitled": ("l.csv", held("set", "train", "test").replace("train\n", "spare\n", 1), (8, 8, 3)),
    "a flag with a slip": ("l.csv", held("is_valid", "0", "1").replace("0\n", "?\n", 1), (8, 8, 3)),
    "lists of one": ("l.jsonl", rows("", '{{"image": "train_images/{n}.png", "labels": ["{name}"]}}', 12), WHOLE),
    "a mapping": ("l.json", json.dumps({f"train_images/{n}.png": ANIMALS[n % 3] for n in range(12)}), WHOLE),
}


@pytest.mark.parametrize("name", LISTS)
def test_list(name):
    file, text, expected = LISTS[name]
    assert counts(write({file: text}) / file) == expected


def test_one_hot_columns_give_the_order_of_the_classes():
    text = "id,cow,ant,bee\n0,0.0,1.0,0.0\n1,0.0,0.0,1.0\n2,1.0,0.0,0.0\n3,0,0,0"
    path = write({"train.csv": text}) / "train.csv"
    assert counts(path) == (4, 3, 0)
    assert discovery.find(path).listings[0].class_order == ["cow", "ant", "bee"]


def test_label_column_by_title_or_number():
    path = write({"l.csv": rows("path,rater,answer", "train_images/{n}.png,me,{k}", 12)}) / "l.csv"
    with pytest.raises(ConfigError, match=r"'rater', 'answer'.*label_column"):
        counts(path)
    assert counts(path, NUMBERS, label_column="Answer") == counts(path, NUMBERS, label_column=3) == WHOLE
    with pytest.raises(ConfigError, match="has only 'rater', 'answer'"):
        counts(path, label_column="reply")


def test_image_root():
    path = write({"l.csv": rows("id,label", "{n},{name}", 12)}, "lists") / "l.csv"
    with pytest.raises(ConfigError, match="image_root"):
        counts(path)
    assert counts(path, image_root="d/train_images") == WHOLE
    write(pictures("more/{n}.png", 12))
    with pytest.raises(ConfigError, match=r"could be .*image_root"):
        counts(path, image_root="d")


def test_names_of_several_words_are_one_label():
    names = ["sea lion", "lion", "sea urchin", "tench, Tinca tinca", "hot dog", "dog"]
    text = "path;labels\n" + "\n".join(f"{n}.png;{name}" for n, name in enumerate(names))
    assert discovery.find(write({"l.csv": text}) / "l.csv").listings[0].labels == names


def test_a_split_column_of_numbers_is_refused():
    with pytest.raises(ConfigError, match=r"'partition'.*0, 2"):
        counts(write({"l.csv": held("partition", "0", "2")}) / "l.csv")


def test_settings_with_no_effect(capsys):
    with pytest.raises(ConfigError, match="label_column has no effect"):
        counts(Path("d/train_images"), label_column="kind")
    counts(Path("d/train_images"), image_root="d")
    assert "image_root has no effect" in capsys.readouterr().err


def test_whole_numbers_as_a_spreadsheet_shows_them():
    path = write({"l.csv": rows("", "train_images/{n}.png,{k}.00E+00", 12)}) / "l.csv"
    assert [canonical(label) for label in discovery.find(path).listings[0].labels] == NUMBERS * 4


def test_a_split_column_with_no_training_rows_is_refused():
    with pytest.raises(ConfigError, match="learn, val"):
        counts(write({"l.csv": held("split", "learn", "val")}) / "l.csv")


def test_one_hot_columns_with_any_title_and_number_format():
    path = write({"l.csv": "file,date,fig\na.png,1.00E+00,0.00E+00\nb.png,,TRUE"}) / "l.csv"
    assert discovery.find(path).listings[0].labels == ["date", "fig"]
