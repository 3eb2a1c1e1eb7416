"""What might lose labels or train on test images stops the first reading. What cannot, stops nothing."""

import json
from pathlib import Path

import pytest
from data_support import classes_in, counts, labelled, pictures, rows, write
from support import cli

from logitcache import ConfigError
from logitcache.config.data import DataConfig
from logitcache.data import discovery

pytestmark = pytest.mark.usefixtures("empty")

FOLDERS = classes_in("images", 12)
FLAT = pictures("images/a{n}.png", 12)
SPLIT = classes_in("train", 12) | classes_in("val", 3)
LABELS = rows("path,label", "images/a{n}.png,{name}", 12)
NESTED = json.dumps([{"data": {"image": f"/up/a{n}.png"}, "result": [{"choice": n % 3}]} for n in range(12)])


def latin(text):
    return (text + "# café\n").encode("cp1252")


DOUBTFUL = {
    "a split in another encoding": (FOLDERS | {"a.csv": latin("path,use\nant/0.png,test\nbee/1.png,train\n")}, "UTF-8"),
    "a split by unknown ids": (FOLDERS | {"train_test_split.txt": "101 1\n102 0"}, "train_test_split.txt may define"),
    "a split by numbers": (FOLDERS | {"split.txt": rows("", "{name}/{n}.png {k}", 12)}, "no column of it says train"),
    "a list of other names": (FOLDERS | {"test.txt": "x/7.jpg\nx/8.jpg"}, "fit none of the images"),
    "an empty list": (FOLDERS | {"test.txt": ""}, "it is empty"),
    "one list of two": (FOLDERS | {"val.txt": "ant/0.png", "test.txt": latin("bee/1.png\n")}, "test.txt may define"),
    "a cut JSON file": (FOLDERS | {"sets.json": '{"test": ["ant/0.png", "bee/1.png"'}, "sets.json may define"),
    "MATLAB": (FOLDERS | {"lists/Train_List.MAT": "?"}, "Train_List.MAT may define"),
    "MATLAB, by another name": (FOLDERS | {"setid.mat": "?"}, "setid.mat may define"),
    "a pickle": (FOLDERS | {"splits.pkl": "?"}, "not read"),
    "labels in another encoding": (FLAT | {"data.csv": latin(LABELS)}, "data.csv may hold labels"),
    "labels in a workbook": (FLAT | {"photos.xlsx": "?"}, "photos.xlsx may hold labels"),
    "labels with other folders": (FLAT | {"l.csv": LABELS.replace("images/", "/upload/")}, "such as /upload/a0.png"),
    "labels with other ids": (FLAT | {"l.csv": rows("id,breed", "photo{n},{name}", 12)}, "no column of it names"),
    "labels deep in JSON": (FLAT | {"export.json": NESTED}, "export.json may hold labels"),
    "some names misspelt": (FLAT | {"l.csv": LABELS.replace("a3.png", "A3.jpg")}, "no table names: images/a3.png"),
    "labels for validation": (
        classes_in("train", 12) | pictures("val/v{n}.png", 3) | {"val/l.csv": latin(rows("", "v{n}.png,{name}", 3))},
        "l.csv may hold labels",
    ),
    "a broken file beside one": (FLAT | {"images/a0.json": '{"label": "ant"}', "images/a1.json": "{"}, "a1.json"),
    "classes that never repeat": (FLAT | {"l.csv": rows("path,who", "images/a{n}.png,p{n}", 12)}, "hardly ever"),
    "a table against the folders": (
        FOLDERS | {"l.csv": rows("path,label", "{name}/{n}.png,{name}", 12).replace("0.png,ant", "0.png,bee")},
        "disagree",
    ),
    "a slip": (FLAT | {"l.csv": LABELS.replace("a3.png,ant", "a3.png,Ant.")}, "'ant' and 'Ant.'"),
    "a failed formula": (FLAT | {"l.csv": LABELS.replace("a3.png,ant", "a3.png,#REF!")}, "counts as a class"),
}


def size(listings):
    return sum(len(listing.keys) for listing in listings)


@pytest.mark.parametrize("top", ["d", "d.zip"])
@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_doubt_stops_and_has_ways_out(name, top, capsys):
    files, words = DOUBTFUL[name]
    data = write(files, top)
    with pytest.raises(ConfigError, match=f"(?s){words}.*trust_data"):
        discovery.listings_of(data, [])
    assert size(discovery.listings_of(data, [], DataConfig(label_column="folder"))) == 12
    assert size(discovery.listings_of(None, [data])) and size(discovery.find_to_predict(data, DataConfig()).listings)

    capsys.readouterr()
    trusted = discovery.listings_of(data, [], DataConfig(trust_data=True), records := {})
    assert "warning" in capsys.readouterr().err
    again = discovery.list_training(data, records=records)
    assert [(each.keys, each.labels) for each in again] == [(each.keys, each.labels) for each in trusted]


HARMLESS = {
    "an unreadable table of other things": (FOLDERS | {"credits.csv": latin("who,year\nme,2020\n")}, (12, 12, 0)),
    "a run's files": (FOLDERS | {"train_log.csv": "train,val\n1,2\n1,3", "test_features.npy": "?"}, (12, 12, 0)),
    "lists beside split folders": (SPLIT | {"train_list.mat": "?", "test.txt": latin("a\n")}, (12, 12, 3)),
    "names of classes": (SPLIT | pictures("test/t{n}.png", 2) | {"labels.json": '{"0": "ant"}'}, (12, 12, 3)),
    "a workbook beside its CSV": (FLAT | {"labels.csv": LABELS, "labels.xlsx": "?"}, (12, 12, 0)),
    "titles beside labels": (FLAT | {"l.csv": LABELS, "t.csv": rows("path,title", "a{n}.png,t{n}", 12)}, (12, 12, 0)),
    "rows of deleted images": (FLAT | {"l.csv": LABELS.replace("a3.png", "gone.png")}, (12, 11, 0)),
    "sources and checksums": (
        FLAT | {"urls.txt": rows("", "x/b{n}.jpg", 12), "md5.txt": rows("", "{n:032x}f images/a{n}.png", 12)},
        (12, 0, 0),
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_loses_nothing_stops_nothing(name):
    files, expected = HARMLESS[name]
    assert counts(write(files)) == expected


def test_a_garbled_zip_stops_and_a_western_one_does_not():
    def named(*names):
        data = write(classes_in(".", 2, ["AAAA", "BBBB", ""]), "d.zip").read_bytes()
        Path("d.zip").write_bytes(data.replace(b"AAAA/", names[0] + b"/").replace(b"BBBB/", names[1] + b"/"))
        return discovery.find(Path("d.zip")).listings[0].labels

    assert named("Löwe".encode("cp437"), "Kühe".encode("cp437")) == ["Löwe", "Kühe"]
    with pytest.raises(ConfigError, match="garbled"):
        named("猫咪".encode("gbk"), "小狗".encode("gbk"))


@pytest.mark.parametrize("data", ["d", "d/metadata.csv"])
def test_labels_that_cannot_be_read_do_not_stop_a_prediction(data):
    write(
        FLAT
        | {
            "metadata.csv": rows("file_name,label,split", "images/a{n}.png,{name},train", 12)
            + "images/a0.png,bee,train"
        }
    )
    with pytest.raises(ConfigError):
        discovery.find(Path(data), DataConfig(task="single"))
    assert labelled(discovery.find_to_predict(Path(data), DataConfig(task="single")).listings, "abc") == (12, 0)


def test_unlabelled_data_loses_only_the_images_that_its_tables_hold_out():
    write(FLAT | {"train.csv": rows("", "a{n}.png,{name}", 4), "test.csv": "a10.png,bee\na11.png,cow"})
    listings = discovery.listings_of(Path("d/train.csv"), [Path("d")])
    assert sorted(key for listing in listings for key in listing.keys) == [f"images/a{n}.png" for n in range(10)]


def test_a_table_that_was_used_must_stay_readable():
    discovery.listings_of(write(FLAT | {"l.csv": LABELS}), [], records=(records := {}))
    with pytest.raises(ConfigError, match="UTF-8"):
        discovery.list_training(write({"l.csv": latin(LABELS)}), records=records)


def test_a_cache_opens_beside_a_new_doubt_but_takes_no_more_images(project):
    Path("data/test_list.mat").write_text("?")
    assert "test_list.mat" in cli("check", "--no-teacher").stderr
    assert "test_list.mat" in cli("save", "--append", status=2).stderr
    cli("save", "--append", "--set", "trust_data=true")


@pytest.mark.parametrize(("ending", "header", "gap"), [("txt", "", " "), ("csv", "image_id,partition", ",")])
def test_celeba_numbers_its_splits(ending, header, gap):
    partition = "\n".join([header, *(f"a{n}.png{gap}{(n >= 6) + (n >= 10)}" for n in range(12))]).strip()
    folder = Path(write(FLAT | {"labels.csv": LABELS, f"list_eval_partition.{ending}": partition}))
    found = [discovery.find(folder, validation=validation).listings for validation in (False, True)]
    assert [sum(len(each.keys) for each in listings) for listings in found] == [6, 4]
