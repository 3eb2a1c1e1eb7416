"""Outputs with no names are matched to the classes by the labels, or by a class map."""

import json
from pathlib import Path

import pytest
import torch
from colour_models import NUMBERS, make_folders, network, paint, teacher

import logitcache
from logitcache.models.classes import matching

BY_CHARACTER = [int(name) for name in sorted(NUMBERS)]
PLAIN = {"mixup": 0, "cutmix": 0, "crop_pad": 0, "epochs": 1}


def save(model, data="data", **settings):
    return logitcache.save(logitcache.SaveConfig(teacher=model, data=data, **PLAIN | settings))


def evaluate(model, **settings):
    return logitcache.evaluate(logitcache.EvalConfig(model=model, data="data", **settings))


@pytest.mark.parametrize(
    ("names", "colours"),
    [(NUMBERS, range(12)), (NUMBERS, BY_CHARACTER), (["ant", "Bee", "cow"], [1, 0, 2]), (NUMBERS[:8], BY_CHARACTER)],
)
def test_timms_and_torchvisions_orders_are_told_apart(empty, names, colours):
    make_folders("data", names, 4)
    assert save(teacher(colours)).teacher_top1 == 100
    assert save(teacher(colours), cache="all", classes="teacher").teacher_top1 == 100
    assert evaluate(teacher(colours)).top1 == 100
    assert logitcache.check(logitcache.CheckConfig(teacher=teacher(colours))).ok


@pytest.mark.parametrize("present", [4, 3])
def test_a_data_sets_own_order(empty, present):
    class Images(list):
        classes = ("shirt", "bag", "coat", "boot")

    data = Images((paint(n % present, n), n % present) for n in range(24))
    assert save(teacher(range(4)), data).teacher_top1 == 100


def test_labels_that_do_not_tell_stop_the_command(empty):
    make_folders("data", ["ant", "Bee", "cow"], 1)
    for command in save, evaluate:
        with pytest.raises(logitcache.LogitcacheError, match=r"do not tell their order.*--class-map"):
            command(teacher([1, 0, 2]))
    assert not Path("cache/manifest.msgpack").exists()
    Path("map.csv").write_text("ant,1\nBee,0\ncow,2\n")
    assert save(teacher([1, 0, 2]), class_map="map.csv").teacher_top1 == 100


def test_an_order_that_is_none_of_the_known_ones_is_refused_though_it_beats_chance(empty):
    make_folders("data", list("abcdef"), 8)
    for command in save, evaluate:
        with pytest.raises(logitcache.LogitcacheError, match="'b' is output 4, 'e' is output 1"):
            command(teacher([0, 4, 2, 3, 1, 5]))
    assert save(teacher([0, 4, 2, 3, 1, 5]), trust_teacher=True).teacher_top1 == pytest.approx(100 * 4 / 6)


@pytest.mark.parametrize("colours", [BY_CHARACTER, range(11, -1, -1)])
def test_a_students_unnamed_classifier_is_sorted(empty, colours):
    make_folders("data", NUMBERS, 4)
    torch.save(network(colours).state_dict(), "w.pth")
    settings = {"data": "data", "val": "data", "img_size": 8, "epochs": 1, "lr": 1e-6, "score_learnt": True}
    assert logitcache.train(logitcache.TrainConfig(model="py:colour_models:network@w.pth", **settings)).top1 == 100


@pytest.mark.parametrize("text", ["dark,0,1\nlight,11\n", "Our classes\nours,theirs\ndark,0\ndark,1\nlight,11\n"])
def test_a_class_map_gives_unlabelled_images_their_classes(empty, text):
    make_folders("data", NUMBERS, 1)
    Path("map.csv").write_text(text)
    save(teacher(), None, unlabelled="data", class_map="map.csv")
    assert list(logitcache.Cache().classes) == ["dark", "light"]
    save(teacher(), None, class_map="map.csv", classes="data", epochs=2)
    for other in "dark,0,2\nlight,11\n", "dark,0,1\nlight,11\nmiddle,5\n":
        Path("map.csv").write_text(other)
        with pytest.raises(logitcache.CacheError, match="class_map"):
            save(teacher(), None, class_map="map.csv", epochs=3)


def test_a_corrected_class_map_is_not_ignored(empty):
    make_folders("data", list("abc"), 2)
    Path("wrong.csv").write_text("a,1\nb,0\nc,2\n")
    Path("right.csv").write_text("a,0\nb,1\nc,2\n")
    for _ in range(2):
        save(teacher(), classes="teacher", class_map="wrong.csv", trust_teacher=True)
    with pytest.raises(logitcache.CacheError, match="class_map, 'a': the cache has 1, you gave 0"):
        save(teacher(), classes="teacher", class_map="right.csv", epochs=2)


def test_a_json_map_may_escape_an_emoji(empty):
    Path("map.json").write_text(json.dumps({"🦉": 0, "a": 1}))
    assert matching.match(["a", "🦉"], matching.Outputs("m", 2, None), Path("map.json")) == {"🦉": [0], "a": [1]}


def test_outputs_that_a_list_gives_one_name_are_merged(empty):
    Path("names.txt").write_text("a\nb\na\n")
    assert matching.match(["a", "b"], matching.Outputs("m", 3, None), Path("names.txt")) == {"a": [0, 2], "b": [1]}
