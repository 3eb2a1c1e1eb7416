"""Data that Hugging Face `datasets`, WebDataset and NumPy wrote."""

import json
from pathlib import Path

import numpy as np
import pytest
from data_support import ANIMALS, classes_in, counts, picture, pictures, pixels, write

from logitcache import ConfigError
from logitcache.config.data import DataConfig
from logitcache.data import discovery

pytestmark = pytest.mark.usefixtures("empty")
ORDER = ["cow", "ant", "bee"]
SPLIT = (12, 12, 3)
WHOLE = (12, 12, 0)


@pytest.fixture
def datasets():
    library = pytest.importorskip("datasets")
    library.disable_progress_bars()
    return library


@pytest.fixture
def animals(datasets):
    def make(count, **more):
        columns = {
            "img": [{"bytes": picture(n), "path": None} for n in range(count)],
            "animal": [ORDER.index(ANIMALS[n % 3]) for n in range(count)],
        }
        typed = {"img": datasets.Image(), "animal": datasets.ClassLabel(names=ORDER)}
        made = datasets.Dataset.from_dict(columns, features=datasets.Features(typed))
        for title, values in more.items():
            made = made.add_column(title, values)
        return made

    return make


def parquet(dataset, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    dataset.to_parquet(name)


def test_a_saved_data_set_after_map_and_filter(datasets, animals):
    datasets.DatasetDict(training=animals(12), dev=animals(3), test=animals(6)).save_to_disk("d", num_shards=None)
    mapped = datasets.load_from_disk("d").map(lambda row: {"extra": 1.5}).filter(lambda row: row["animal"] > 0)
    assert list(Path("d/training").glob("cache-*.arrow"))
    assert counts("d") == SPLIT and counts("d/training") == WHOLE
    assert discovery.find(Path("d")).listings[0].class_order == ORDER
    mapped.save_to_disk("e")
    assert counts("e") == (8, 8, 2)


def test_the_cache_folder_of_load_dataset(datasets, animals):
    parquet(animals(12), "d/train.parquet")
    parquet(animals(3), "d/validation.parquet")
    files = {"train": "d/train.parquet", "validation": "d/validation.parquet"}
    builder = pytest.importorskip("datasets.packaged_modules.parquet.parquet").Parquet(
        data_files=files, cache_dir="cache"
    )
    builder.download_and_prepare()
    builder.as_dataset().map(lambda row: {"extra": 1})
    assert counts("cache") == SPLIT


@pytest.mark.parametrize(
    "names",
    [
        ["data/train-00000-of-00002-9fa1.parquet", "data/train-00001-of-00002-c3be.parquet", "data/eval-0.parquet"],
        ["all/partial-train/0000.parquet", "all/partial-train/0001.parquet", "all/partial-test/0000.parquet"],
        ["split=train/a.parquet", "split=train/b.parquet", "split=val/a.parquet"],
        ["0.parquet", "1.parquet", "test.parquet"],
    ],
)
def test_parquet_splits(animals, names):
    for name, count in zip(names, (6, 6, 3)):
        parquet(animals(count), f"d/{name}")
    write({"assets/a.png": picture(0), "assets/b.png": picture(0), "README.md": "# Animals"})
    assert counts("d") == SPLIT


@pytest.mark.parametrize("name", ["train-0.parquet", "train/0.parquet", "0.parquet"])
def test_configurations_are_named(animals, name):
    for size in ("full", "small"):
        parquet(animals(6), f"d/{size}/{name}")
    with pytest.raises(ConfigError, match="full, small"):
        counts("d")
    assert counts(f"d/{{full,small}}/{name}") == WHOLE


def test_the_card_declares_splits_and_the_default_configuration(animals):
    for name, count in {"a/x": 12, "a/y": 3, "b/x": 6}.items():
        parquet(animals(count), f"d/{name}.parquet")
    files = [{"split": "train", "path": "a/x*"}, {"split": "test", "path": ["a/y.parquet"]}]
    configs = [{"config_name": "a", "default": True, "data_files": files}, {"config_name": "b", "data_files": "b/*"}]
    assert counts(write({"README.md": f"---\nconfigs: {json.dumps(configs)}\n---\n# Animals"})) == SPLIT


def test_columns_of_a_parquet_file(datasets, animals):
    parquet(animals(12, split=["train"] * 9 + ["test"] * 3), "split.parquet")
    assert counts("split.parquet") == (9, 9, 3)
    parquet(animals(12, legs=[0, 1] * 6).cast_column("legs", datasets.ClassLabel(names=["4", "6"])), "two.parquet")
    with pytest.raises(ConfigError, match="'animal', 'legs'"):
        counts("two.parquet")
    assert counts("two.parquet", label_column="animal") == WHOLE
    parquet(animals(2, labels=[[0], [0, 2]]), "many.parquet")
    assert list(map(str, discovery.find(Path("many.parquet")).listings[0].labels)) == ["0", "0|2"]


def test_a_data_set_in_memory_is_labelled_by_name(animals):
    assert counts(animals(12)) == WHOLE
    assert discovery.find(animals(3)).listings[0].class_order == ORDER


def test_an_image_folder_is_split_as_datasets_splits_it(datasets):
    write(classes_in("x/my_training", 12) | classes_in("x/my_dev", 3))
    patterns = datasets.data_files.get_data_patterns(str(Path("d").absolute()))
    theirs = datasets.data_files.DataFilesDict.from_patterns(patterns, str(Path("d").absolute()))
    assert counts("d")[1:] == (len(theirs["train"]), len(theirs["validation"])) == (12, 3)


def shards(pattern, count, fields):
    webdataset = pytest.importorskip("webdataset")
    Path(pattern).parent.mkdir(parents=True, exist_ok=True)
    with webdataset.ShardWriter(pattern, maxcount=5, verbose=0) as writer:
        for n in range(count):
            writer.write({"__key__": f"part{n % 2}/{n:04}", **fields(n)})


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        (lambda n: {"png": picture(n), "depth.png": picture(n + 1), "cls": n % 3}, {}),
        (lambda n: {"input.png": picture(n), "mask.png": picture(n + 1), "json": {"label": n % 3}}, {}),
        (lambda n: {"png": picture(n), "json": {"kind": n % 3, "url": "x"}}, {"label_column": "kind"}),
        (lambda n: {"png": picture(n), "txt": str(n % 3)}, {"label_column": "txt"}),
    ],
)
def test_webdataset(fields, settings):
    shards("d/animals-train-%06d.tar", 12, fields)
    shards("d/animals-val-%06d.tar", 3, fields)
    assert counts("d", ["0", "1", "2"], **settings) == SPLIT


def test_shards_with_metadata_beside_them(datasets):
    """img2dataset writes this."""
    shards("d/%05d.tar", 12, lambda n: {"png": picture(n), "json": {"label": ANIMALS[n % 3]}, "txt": "a caption"})
    parquet(datasets.Dataset.from_dict({"url": ["x"]}), "d/00000.parquet")
    assert counts(write({"00000_stats.json": '{"count": 5}'})) == WHOLE


def arrays(count):
    return np.stack([pixels(n) for n in range(count)]), np.arange(count, dtype=np.uint8) % 3


def test_npz():
    numbers = ["0", "1", "2"]
    parts = {"train": arrays(12), "val": arrays(3), "test": arrays(6)}
    named = {f"{split}_images": x for split, (x, _) in parts.items()}
    np.savez_compressed("a.npz", **named, **{f"{split}_labels": y[:, None] for split, (_, y) in parts.items()})
    assert counts("a.npz", numbers) == SPLIT
    (x, y), (test_x, test_y) = parts["train"], parts["val"]
    np.savez("b.npz", x_train=x, y_train=np.eye(3)[y], x_test=test_x, y_test=np.eye(3)[test_y], classes=ANIMALS)
    assert counts("b.npz") == SPLIT
    with pytest.raises(ConfigError, match=r"a\.npz, b\.npz"):
        counts(".")
    np.savez("c.npz", x.transpose(0, 3, 1, 2), y)
    assert counts("c.npz", numbers) == WHOLE


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"images": np.zeros((2, 8, 8), "u1"), "labels": [[0.5, 0.5, 0], [0, 0, 1]]}, "holds scores"),
        ({"train_images": np.zeros((2, 8, 8, 8), "u1")}, "volumes"),
        ({"images": np.zeros((2, 8, 8), "u1"), "labels": np.array([{}, {}])}, "Python objects"),
        ({"features": np.zeros((2, 8))}, "array of images"),
    ],
)
def test_npz_that_cannot_be_used(content, words):
    np.savez("a.npz", **content)
    with pytest.raises(ConfigError, match=words):
        counts("a.npz")


@pytest.mark.parametrize("settings", [{}, {"label_column": "animal"}])
def test_a_test_file_without_the_column_of_labels(animals, settings):
    parquet(animals(12), "d/train.parquet")
    parquet(animals(4, camera=["a", "b"] * 2).remove_columns("animal"), "d/test.parquet")
    assert counts("d", **settings) == WHOLE


def test_a_column_of_masks_is_not_the_images(datasets, animals, capsys):
    def with_first(title):
        others = datasets.Dataset.from_dict({title: [{"bytes": picture(n + 1), "path": None} for n in range(12)]})
        parts = [others.cast_column(title, datasets.Image()), animals(12).rename_column("img", "photo")]
        parquet(datasets.concatenate_datasets(parts, axis=1), f"{title}.parquet")
        return Path(f"{title}.parquet")

    assert counts(with_first("mask")) == WHOLE
    with pytest.raises(ConfigError, match="trust_data"):
        discovery.find(with_first("before"))
    discovery.find(Path("before.parquet"), DataConfig(trust_data=True))
    assert "warning: The images are taken from the column before, and not from photo" in capsys.readouterr().err


def test_lists_in_the_json_of_pandas_and_of_datasets(datasets):
    write(pictures("{n}.png", 12))
    table = datasets.Dataset.from_list([{"path": f"{n}.png", "label": ANIMALS[n % 3]} for n in range(12)])
    table.to_json("d/lines.json")
    table.to_pandas().to_json("d/columns.json")
    assert counts("d/lines.json") == counts("d/columns.json") == WHOLE


@pytest.mark.parametrize(("image", "mask", "label"), [("jpg", "png", "cls"), ("input.png", "depth.png", "output.cls")])
def test_a_sample_with_two_pictures_is_one_image(image, mask, label):
    webdataset = pytest.importorskip("webdataset")
    with webdataset.TarWriter("shard-000.tar") as shard:
        for n in range(12):
            shard.write({"__key__": f"s{n}", image: picture(n), mask: picture(n + 1), label: n % 3})
    assert counts("shard-000.tar", ["0", "1", "2"]) == WHOLE
