"""Splits and classes are found in trees as people lay them out, on disk and in archives alike."""

import json
from pathlib import Path

import pytest
from data_support import ANIMALS, classes_in, counts, picture, pictures, rows, write

from logitcache import ConfigError
from logitcache.data import discovery

pytestmark = pytest.mark.usefixtures("empty")
FORMS = pytest.mark.parametrize("top", ["d", "d.zip", "d.tar"])


def split(training, held_out):
    return classes_in(training, 12) | classes_in(held_out, 3)


def coco(count):
    return json.dumps(
        {
            "images": [{"id": n + 5, "file_name": f"{n}.png"} for n in range(count)],
            "annotations": [{"image_id": n + 5, "category_id": n % 3 + 1} for n in range(count)],
            "categories": [{"id": k + 1, "name": name} for k, name in enumerate(ANIMALS)],
        }
    )


def json_rows(numbers):
    return [[f"{ANIMALS[n % 3]}/{n}.png", n % 3, ANIMALS[n % 3]] for n in numbers]


SPLIT = (12, 12, 3)
WHOLE = (12, 12, 0)
LAYOUTS = {
    "capitals": (split("TRAINING", "Evaluation"), SPLIT),
    "dev": (split("train", "dev"), SPLIT),
    "years": (split("train2017", "val2017"), SPLIT),
    "joined words": (split("TrainSet", "testset"), SPLIT),
    "other words": (split("Train_Alphabet", "Test Photos"), SPLIT),
    "trainval": (split("trainval", "test"), SPLIT),
    "doubled": (split("seg_train/seg_train", "seg_test/seg_test") | pictures("seg_pred/{n}.png", 4), SPLIT),
    "deep": (split("a/b/train/images", "a/b/valid/images") | {"a/cover.png": picture(0)}, SPLIT),
    "wrapper named train": (split("train/train", "train/test"), SPLIT),
    "beside figures": (split("data/train", "data/test") | pictures("figures/{n}.png", 2), SPLIT),
    "class first": (pictures("{name}/train/{n}.png", 12) | pictures("{name}/test/{n}.png", 3), SPLIT),
    "training in parts": (classes_in("train.X1", 6) | classes_in("train.X2", 6) | classes_in("val.X", 3), SPLIT),
    "val before test": (split("train", "val") | classes_in("test", 6), SPLIT),
    "labelled test before bare val": (split("train", "test") | pictures("val/{n}.png", 6), SPLIT),
    "one class held out": (classes_in("train", 12) | classes_in("val", 1), (12, 12, 1)),
    "bare test": (classes_in("train", 12) | pictures("test/todo/{n}.png", 3), WHOLE),
    "beside unlabeled": (classes_in("train", 12) | pictures("unlabeled/{n}.png", 30), WHOLE),
    "lone test": (classes_in("test", 12), WHOLE),
    "wrapped classes": (classes_in("set/v2", 12) | {"logo.png": picture(0)}, WHOLE),
    "figure among classes": (classes_in(".", 12) | {"assets/teaser.png": picture(0)}, WHOLE),
    "masks": (classes_in("images", 12) | classes_in("masks", 12), WHOLE),
    "subfolders of classes": (pictures("{name}/day/{n}.png", 6) | pictures("{name}/night/{n}.png", 6), WHOLE),
    "wrapped, no classes": (pictures("images/{n}.png", 12), (12, 0, 0)),
    "metadata.jsonl": (
        pictures("train/x/{n}.png", 13)
        | {"train/metadata.jsonl": rows("", '{{"file_name": "x/{n}.png", "kind": "{name}"}}', 12)},
        WHOLE,
    ),
    "captions only": (
        pictures("{n}.png", 12) | {"metadata.csv": rows("file_name,text", "{n}.png,a {name}", 12)},
        (12, 0, 0),
    ),
    "boxes": (
        pictures("train/{name}/images/t{n}.png", 12)
        | pictures("val/images/{n}.png", 3)
        | {"val/notes.txt": rows("", "{n}.png\t{name}\t0\t{k}\t9\t9", 3), "words.txt": "ant\tan insect"},
        SPLIT,
    ),
    "one-hot per split": (
        pictures("train/{n}.png", 3)
        | pictures("valid/{n}.png", 2)
        | {"train/_classes.csv": "filename, ant, bee, cow\n0.png, 1, 0, 0\n1.png, 0, 1, 0\n2.png, 0, 0, 1"}
        | {"valid/_classes.csv": "filename, ant, bee, cow\n0.png, 1, 0, 0\n1.png, 0, 1, 0"},
        (3, 3, 2),
    ),
    "competition": (
        pictures("train/{n}.png", 12)
        | pictures("test/{n}.png", 3)
        | {"labels.csv": rows("id,breed", "{n},{name}", 12), "sample_submission.csv": rows("id,breed", "{n},ant", 3)},
        WHOLE,
    ),
    "images in parts": (
        pictures("part_1/a{n}.png", 6)
        | pictures("part_2/b{n}.png", 6)
        | {"all.csv": rows("image_id,dx", "a{n},{name}", 6) + rows("", "b{n},{name}", 6)},
        WHOLE,
    ),
    "split lists": (
        pictures("images/{name}/a{n}.png", 12)
        | pictures("images/{name}/b{n}.png", 3)
        | {"meta/train.txt": rows("", "{name}/a{n}", 12), "meta/test.txt": rows("", "{name}/b{n}", 3)},
        SPLIT,
    ),
    "split by id": (
        classes_in("images", 15)
        | {"images.txt": rows("", "7{n} {name}/{n}.png", 15), "image_class_labels.txt": rows("", "7{n} {k}", 15)}
        | {"train_test_split.txt": "".join(f"7{n} {int(n < 12)}\n" for n in range(15))},
        SPLIT,
    ),
    "split by file name": (pictures("{name}/train_{n}.png", 12) | pictures("{name}/test_{n}.png", 3), SPLIT),
    "tags beside class folders": (
        classes_in(".", 12) | {"tags.csv": rows("path,tags", "{name}/{n}.png,photo {name}", 12)},
        WHOLE,
    ),
    "namesakes in a table of sizes": (
        {f"{name}/{n}.png": picture(k) for k, name in enumerate(ANIMALS) for n in range(4)}
        | {"sizes.csv": rows("file,width", "{n}.png,16", 4)},
        WHOLE,
    ),
    "coco": (pictures("{n}.png", 12) | {"_annotations.coco.json": coco(12)}, WHOLE),
    "class names are no labels": (pictures("{n}.png", 12) | {"labels.txt": "0 cow\n1 ant\n2 bee"}, (12, 0, 0)),
    "a label beside each": (pictures("{n}.png", 12) | {f"{n}.cls": ANIMALS[n % 3] for n in range(12)}, WHOLE),
    "masks in each class": (pictures("{name}/images/{n}.png", 12) | pictures("{name}/masks/{n}.png", 12), WHOLE),
    "a mask beside each": (classes_in(".", 12) | pictures("{name}/{n}_mask.png", 12), WHOLE),
    "names that end in mask": (pictures("{name}/{n}_mask.png", 12), WHOLE),
    "classes under their letters": (
        {f"{ANIMALS[n % 3][0]}/{ANIMALS[n % 3]}/{n}.png": picture(n) for n in range(12)},
        WHOLE,
    ),
    "a folder for each split's list": (
        pictures("data_256/x/a{n}.png", 12)
        | pictures("val_256/b{n}.png", 3)
        | {"train.txt": rows("", "/x/a{n}.png {name}", 12), "val.txt": rows("", "b{n}.png {name}", 3)},
        SPLIT,
    ),
    "classes followed by boxes": (
        classes_in("train", 12)
        | pictures("val/v{n}.png", 3)
        | {"val_solution.csv": rows("ImageId,PredictionString", "v{n},{name} 1 {n} 8 9 {name} 2 2 5 5 ", 3)},
        SPLIT,
    ),
    "rows in JSON": (
        classes_in("images", 15)
        | {"split.json": json.dumps({"train": json_rows(range(12)), "val": json_rows(range(12, 15))})},
        SPLIT,
    ),
    "pairs in JSON": (
        pictures("{n}.png", 12)
        | {"dataset.json": json.dumps({"labels": [[f"{n}.png", ANIMALS[n % 3]] for n in range(12)]})},
        WHOLE,
    ),
    "a row of totals": (
        pictures("{n}.png", 4) | {"l.csv": "path,ant,bee,is_valid\n0.png,1,0,0\n1.png,0,1,0\n3.png,1,0,1\nTotal,2,1,1"},
        (2, 2, 1),
    ),
    "labels beside each, as Windows writes them": (
        pictures("{n}.png", 12) | {f"{n}.CLS": f"{ANIMALS[n % 3]}\r\n".encode("utf-16") for n in range(12)},
        WHOLE,
    ),
    "splits beside each": (
        pictures("{n}.png", 15)
        | {
            f"{n}.json": json.dumps({"label": ANIMALS[n % 3], "split": "train" if n < 12 else "test"})
            for n in range(15)
        },
        SPLIT,
    ),
    "a table among many notes": (
        pictures("{n}.png", 12) | {f"note{n}.txt": "?" for n in range(70)} | {"l.csv": rows("", "{n}.png,{name}", 12)},
        WHOLE,
    ),
    "dots in names": (pictures("{name}/img.{n}.png", 12) | pictures("{name}/img.png", 3), (15, 15, 0)),
}


@FORMS
@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(name, top):
    files, expected = LAYOUTS[name]
    assert counts(write(files, top)) == expected


@pytest.mark.parametrize(
    "names",
    [
        ["car", "train", "ship"],
        ["train_station", "test_tube", "valid"],
        ["mask", "no_mask", "unknown"],
        ["kö", "猫", "кот"],
    ],
)
@FORMS
def test_classes_that_sound_like_something_else(names, top):
    assert counts(write(classes_in(".", 12, names), top), names) == WHOLE


REFUSED = {
    "sizes": (split("small/train", "small/val") | split("large/train", "large/val"), "large, small"),
    "versions": (classes_in("color", 6) | classes_in("grey", 6), "color, grey"),
    "two sizes of two classes": (classes_in("160px", 2) | classes_in("320px", 2), "160px, 320px"),
    "an unknown split": (classes_in("train", 2) | classes_in("final", 2), "final, train"),
    "splits among classes": ({f"{name}/a.png": picture(0) for name in ["train", "dev", *"abcdef"]}, "look like splits"),
    "prefixes": (split("a_train", "a_test") | split("b_train", "b_test"), "a_train, b_train"),
    "no training": (split("val", "test"), "none for training"),
    "folds": (
        classes_in("images", 3) | {"train1.txt": "ant/0.png\nbee/1.png", "test2.txt": "ant/0.png\ncow/2.png"},
        "train1.txt",
    ),
    "two labellings": (classes_in(".", 6) | {"l.csv": rows("path,label", "{name}/{n}.png,x{n}", 6)}, "label_column"),
}


@FORMS
@pytest.mark.parametrize("name", REFUSED)
def test_doubt_stops(name, top):
    files, words = REFUSED[name]
    with pytest.raises(ConfigError, match=words):
        counts(write(files, top))


def test_label_column_folder_settles_doubt():
    write({f"{name}/{part}/1.png": picture(k) for k, name in enumerate(ANIMALS) for part in "abcd"})
    with pytest.raises(ConfigError, match="label_column=folder"):
        counts("d")
    assert counts("d", label_column="folder") == WHOLE


def test_what_was_understood_is_said(capsys):
    counts(write(split("x/Training", "x/Testing") | pictures("x/extra/{n}.png", 2)))
    said = capsys.readouterr().err
    assert "train: 12 images in x/Training, 3 classes (ant, bee, cow)" in said
    assert "test: 3 images in x/Testing, 3 classes (ant, bee, cow); for validation" in said
    assert "Leaving out 2 pictures" in said


def test_a_label_with_spaces_is_the_rest_of_its_line():
    names = ["707-320", "Cessna 172", "Sea King Mk 4"]
    write(pictures("images/x{n}.png", 12) | {"all.txt": "".join(f"x{n} {names[n % 3]}\n" for n in range(12))})
    assert counts("d", names) == counts("d/all.txt", names) == WHOLE


def test_archives_named_for_splits_with_labels_beside_them():
    write(pictures("train/a{n}.png", 12), "d/train.zip")
    write(pictures("test/b{n}.png", 3), "d/test.zip")
    write({"trainLabels.csv": rows("id,label", "a{n},{name}", 12), "teaser.png": picture(0)})
    assert counts("d") == WHOLE


def test_an_archive_beside_its_unpacked_images_is_not_read():
    write(split("train", "val"), "d/all.zip")
    assert counts(write(classes_in(".", 6))) == (6, 6, 0)


def test_zip_names_in_utf8_with_no_flag():
    """macOS and Info-ZIP write such names. Placeholders of the same length keep zipfile from setting the flag."""
    names = ["猫", "犬", "e\u0301"]
    path = write(classes_in(".", 12, ["AAA", "BBB", "CCC"]), "d.zip")
    data = path.read_bytes()
    for placeholder, name in zip([b"/AAA/", b"/BBB/", b"/CCC/"], names):
        data = data.replace(placeholder, f"/{name}/".encode())
    path.write_bytes(data)
    assert counts(path, names) == WHOLE


def test_unlabelled_data_keeps_its_splits_and_raises_no_doubt_about_labels():
    write(pictures("train/{n}.png", 4) | pictures("test/{n}.png", 2) | {"l.csv": "path,a,b\ntrain/0.png,x,y"})
    (listing,) = discovery.listings_of(None, [Path("d")])
    assert listing.keys == [f"train/{n}.png" for n in range(4)]


def test_a_table_of_other_facts_does_not_replace_numbered_classes():
    names = ["n01", "n02", "n03"]
    write({"about.csv": "path,camera\n" + "".join(f"{names[n % 3]}/{n}.png,c{n % 2}\n" for n in range(12))})
    assert counts(write(classes_in(".", 12, names)), names) == WHOLE
