"""Every way to write several labels for an image gives the same tags, and doubt stops."""

import json
from pathlib import Path

import numpy as np
import pytest
from data_support import picture, pictures, pixels, write

from logitcache import ConfigError
from logitcache.config.data import DataConfig, for_tags
from logitcache.data import discovery, tags
from logitcache.data.samples import ROW, Samples, several_hot
from logitcache.data.tags import Tags

NAMES = ["ant", "bee", "cow"]
TAGS = [["ant"], ["ant", "bee"], ["bee"], ["bee", "cow"], ["cow"], ["ant", "bee", "cow"]]
HOT = [[int(name in own) for name in NAMES] for own in TAGS]


@pytest.fixture(autouse=True)
def images(empty):
    write(pictures("{n}.png", len(TAGS)))


def table(header, *columns):
    rows = (",".join([f"{n}.png", *cells]) for n, cells in enumerate(zip(*columns)))
    return "\n".join([header, *rows])


def joined(separator):
    return [f'"{separator.join(own)}"' for own in TAGS]


def read(data, **settings):
    data = Path(data) if isinstance(data, str) else data
    listings = discovery.find(data, DataConfig(**settings), record=(record := {})).listings
    obeyed = discovery.find(data, DataConfig(**settings), quiet=True, record=record).listings
    assert [listing.labels for listing in obeyed] == [listing.labels for listing in listings]
    pairs = sorted((pair for listing in listings for pair in zip(listing.keys, listing.labels)), key=lambda p: p[0])
    return [label and list(tags.names_of(label)) for _, label in pairs]


LISTED = [f'"{own}"' for own in TAGS]
FLAGS = [",".join(map(str, row)) for row in HOT]
COCO = {
    "images": [{"id": n, "file_name": f"{n}.png"} for n in range(len(TAGS))],
    "categories": [{"id": n, "name": name} for n, name in enumerate(NAMES)],
    "annotations": [
        {"image_id": n, "category_id": NAMES.index(name)} for n, own in enumerate(TAGS) for name in own * 2
    ],
}
FORMS = {
    "bars.csv": table("path,label", joined("|")),
    "semicolons.csv": table("path,labels", joined("; ")),
    "commas.csv": table("path,class", joined(",")),
    "spaces.csv": table("path,tags", joined(" ")),
    "any title.csv": table("path,genres", joined("|")),
    "no header.txt": "\n".join(f"{n}.png {' '.join(own)}" for n, own in enumerate(TAGS)),
    "python.csv": table("path,labels", LISTED),
    "numpy.csv": table("path,labels", [str(np.array(own)) for own in TAGS]),
    "repeated.csv": "path,label\n" + "\n".join(f"{n}.png,{name}" for n, own in enumerate(TAGS) for name in own),
    "hot.csv": table("path,ant,bee,cow", FLAGS),
    "list and hot.csv": table("path,genre,ant,bee,cow", LISTED, FLAGS),
    "bars and hot.csv": table("path,kinds,Ant,Bee,Cow", joined("|"), FLAGS),
    "titled and hot.csv": table("path,labels,ant,bee,cow,blurred", joined(" "), FLAGS, "010101"),
    "lists.jsonl": "\n".join(json.dumps({"file_name": f"{n}.png", "labels": own}) for n, own in enumerate(TAGS)),
    "mapping.json": json.dumps({f"{n}.png": own for n, own in enumerate(TAGS)}),
    "by class.json": json.dumps({name: [f"{n}.png" for n, own in enumerate(TAGS) if name in own] for name in NAMES}),
    "coco.json": json.dumps(COCO),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_list_as_the_data_or_among_the_images(name, capsys):
    write({name: FORMS[name]})
    assert read(f"d/{name}") == read("d") == read("d", task="multilabel") == TAGS
    assert "multi-label with 1.7 each of 3 tags (ant, bee, cow)" in capsys.readouterr().err


def test_shards_arrays_and_sequences():
    for shard, numbers in enumerate([range(4), [4], [5]]):  # the later ones could not tell by themselves
        files = {f"{n}.png": picture(n) for n in numbers}
        write(files | {f"{n}.json": json.dumps({"labels": TAGS[n]}) for n in numbers}, f"shards/{shard:03}.tar")
    np.savez("a.npz", images=np.stack([pixels(n) for n in range(6)]), labels=HOT, classes=NAMES)
    assert read("shards") == read("a.npz") == read([(pixels(0), own) for own in TAGS]) == TAGS


def test_one_table_settles_how_the_others_are_read():
    write(
        {
            "train.csv": "path,tags\n0.png,ant bee\n1.png,ant\n2.png,cow\n3.png,bee",
            "val.csv": "path,tags\n4.png,bee cow",
        }
    )
    assert discovery.find(Path("d"), validation=True).listings[0].labels == [Tags(("bee", "cow"))]


@pytest.mark.parametrize(
    ("cells", "separator"),
    [
        (["hot dog", "hot", "dog"], " "),
        ([f"{colour} {thing}" for colour in ("red", "blue") for thing in ("hat", "shirt", "shoe")], " "),
        (["animal|cat", "animal|dog", "plant|rose"], "|"),
        (["apple, healthy", "apple, scab", "tomato, healthy", "tomato, mould"], ", "),
        (["Paris, France", "Lyon, France", "Rome, Italy"], ", "),
    ],
)
def test_a_cell_that_may_be_one_name_or_several_needs_the_task(cells, separator):
    write({"l.csv": table("path,label", [f'"{cell}"' for cell in cells])})
    with pytest.raises(ConfigError, match=r"one name or several.*task=multilabel or task=single"):
        read("d/l.csv")
    assert read("d/l.csv", task="single") == [[cell] for cell in cells]
    assert read("d/l.csv", task="multilabel") == [sorted(cell.split(separator)) for cell in cells]
    assert read("d/l.csv", label_separator="none") == [[cell] for cell in cells]


def test_tags_of_several_words_stay_whole():
    expected = [["sea lion", "sea urchin"], ["sea lion"]]
    write({"a.csv": "path,label\n0.png,sea lion\n0.png,sea urchin\n1.png,sea lion"})
    write({"b.csv": "path,tags\n0.png,sea lion|sea urchin\n1.png,sea lion"})
    assert read("d/a.csv") == read("d/a.csv", task="multilabel") == read("d/b.csv") == expected


def test_beside_a_way_to_say_no_tags_an_empty_cell_is_unlabelled():
    write({"a.csv": table("path,tags", ["ant|bee", "[]", ""]), "b.csv": table("path,ant,bee", ["1,1", "0,0", ","])})
    write({"c.csv": table("path,tags,ant,bee", ["ant|bee,1,1", ",0,0", ",,"])})
    write({"signed.csv": table("path,ant,bee", ["1,1", "-1,-1", ","])})
    expected = [["ant", "bee"], [], None]
    assert read("d/a.csv") == read("d/b.csv") == read("d/c.csv") == read("d/signed.csv", task="multilabel") == expected


@pytest.mark.parametrize("data", ["d", "d/l.csv"])
@pytest.mark.parametrize("first", ["ant|bee", "ant"])
def test_an_empty_cell_of_tags_needs_a_meaning(data, first):
    write({"l.csv": table("path,tags", [first, "bee", "ant", "", "", "bee"])})
    with pytest.raises(ConfigError, match=r"line 5: 'tags' is empty.*empty_tags=negative"):
        read(data)
    assert read(data, empty_tags="negative")[2:5] == [["ant"], [], []]
    assert read(data, empty_tags="unlabelled")[2:5] == [["ant"], None, None]

    discovery.find(Path(data), DataConfig(empty_tags="negative"), record=(record := {}))
    assert discovery.find(Path(data), record=record).listings[0].labels[3] == Tags(())
    with pytest.raises(ConfigError, match="with empty_tags=negative"):
        discovery.find(Path(data), DataConfig(empty_tags="unlabelled"), record=record)


def test_one_second_label_among_many_may_be_a_slip():
    write({"l.csv": table("path,label", NAMES * 10) + "\n0.png,bee"})
    with pytest.raises(ConfigError, match=r"lines 2 and 32. Only 1 of 30 .* task=multilabel"):
        read("d/l.csv")
    assert read("d/l.csv", task="multilabel")[:2] == [["ant", "bee"], ["bee"]]


@pytest.mark.parametrize(
    ("text", "settings", "words"),
    [
        (table("path,genre,ant,bee,cow", LISTED[::-1], FLAGS), {}, "line 2 has the tags ant.bee.cow .* but marks ant"),
        (table("path,ant,bee", ["1,1", "-1,0"]), {"task": "multilabel"}, "-1 beside 0 and 1 in 'ant'"),
        (
            table("path,genre,old,new", LISTED, ["0,1", "1,1"] * 3),
            {"task": "multilabel"},
            "may have its tags in 'genre', or in",
        ),
        (table("path,ant,bee,cow", [*FLAGS[:5], "1,N/A,1"]), {"task": "multilabel"}, "line 7: 'bee' is N/A"),
        (table("path,ant,bee,cow,rater", FLAGS, "aabbab"), {}, "could be the label.*task=multilabel"),
        (FORMS["python.csv"], {"task": "single"}, "line 3 has several labels.*task=multilabel"),
        (FORMS["hot.csv"], {"task": "single"}, "line 3 marks ant, bee at once.*task=multilabel"),
        (FORMS["repeated.csv"], {"task": "single"}, "two labels.*task=multilabel"),
    ],
)
def test_contradictions_stop(text, settings, words):
    write({"l.csv": text})
    with pytest.raises(ConfigError, match=words):
        read("d/l.csv", **settings)


def test_sample_lists_join_and_renumber_their_tags():
    def samples(*labels):
        return Samples.of(np.zeros(len(labels), ROW), [""] * len(labels), labels)

    parts = [samples("cow", None), samples(Tags(("ant", "cow")), Tags(()), None, Tags(("bee",)))]
    joined, index = Samples.join(parts), {"cow": 0, "ant": 1}
    assert several_hot(joined.tags(index), 2).tolist() == [[1, 0], [-1, -1], [1, 1], [0, 0], [-1, -1], [0, 0]]
    assert joined.labelled(index).tolist() == [True, False, True, True, False, True]
    assert joined.labels(index).tolist() == [0, -1, -1, -1, -1, -1]


def test_names_that_share_their_words_are_not_taken_for_tags():
    cards = [f"{rank} of {suit}" for rank in ("ace", "two", "ten") for suit in ("spades", "hearts", "clubs")]
    assert not tags.find_split([*cards, "joker"], "labels").certain


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["sea lion", "sea otter", "[]"], [["sea lion"], ["sea otter"], []]),
        (["ant sky", "ant", "sky"], [["ant", "sky"], ["ant"], ["sky"]]),
        (["sea lion|new", "ant|sky"], [["new", "sea lion"], ["ant", "sky"]]),
    ],
)
def test_the_classes_of_a_model_settle_how_a_short_list_is_read(cells, expected):
    write({"val.csv": table("path,tags", cells)})
    (listing,) = discovery.find(
        Path("d/val.csv"), for_tags(DataConfig(), ["sea lion", "sea otter", "ant", "sky"])
    ).listings
    assert listing.labels == [Tags(tuple(names)) for names in expected]


def test_tags_in_json_files_are_read_only_on_request():
    write({f"{n}.json": json.dumps({"tags": own}) for n, own in enumerate(TAGS)})
    with pytest.raises(ConfigError, match="task=multilabel"):
        read("d")
    assert read("d", task="single") == [None] * len(TAGS)
    assert read("d", task="multilabel") == TAGS
