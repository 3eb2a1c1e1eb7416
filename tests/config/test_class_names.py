"""The ways to give class names."""

import json
from pathlib import Path

import pytest

import logitcache
from logitcache.config.prompts import prompts_of, refuse_negations
from logitcache.config.teacher import PromptConfig
from logitcache.errors import ConfigError

NAMES = ["café", "ice_cream", "no", "007"]
FILES = {
    "names.txt": "# mine\ncafé\n\n ice_cream \nno\n007\n",
    "names": "café, ice_cream, no, 007",
    "names.csv": '"café",\n"ice_cream",\nno,\n007,\n',
    "names.yaml": "- café\n- ice_cream\n- no\n- 007\n",
    "mapping.yml": "café:\nice_cream: ice cream\nno: []\n007:\n",
    "mapping.txt": "café:\nice_cream:\n  - ice cream\nno:\n007:\n",
    "names.json": json.dumps(NAMES, indent="\t"),
    "mapping.json": json.dumps(dict.fromkeys(NAMES) | {"ice_cream": ["ice cream"]}),
}


def read(given, **settings):
    return prompts_of(PromptConfig(class_names=given, **settings))


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_prompts(empty, name, encoding, newline):
    Path(name).write_text(FILES[name], encoding=encoding, newline=newline)
    assert read(name) == read(Path(name)) == read(NAMES) == read(",".join(NAMES))
    assert read(name).names == NAMES and read(name).texts()[1] == ["a photo of a ice cream.", "ice cream"]


def test_a_name_may_hold_commas_and_colons(empty):
    Path("names.txt").write_text("tench, Tinca tinca\nsign: stop\n")
    assert read("names.txt").names == ["tench, Tinca tinca", "sign: stop"]


def test_descriptions_replace_the_name_in_every_template():
    prompts = read({"a": ["x", "y"], "b": None}, templates=["1 {}", "{} 2"], class_shares={"b": 30, "a": 10})
    assert prompts.texts() == [["1 x", "x 2", "1 y", "y 2"], ["1 b", "b 2"]]
    assert prompts.shares == [0.25, 0.75]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("absent.txt", None, "no file absent.txt"),
        ("a,,b", None, "is empty"),
        ("a,b,a", None, "'a' twice"),
        ("n.txt", "", "two classes or more"),
        ("n.txt", "a\tone\nb\ttwo", "several columns"),
        ("n.csv", "a,one\nb,two", "several columns"),
        ("n.csv", "Class name\na\nb", "looks like no class"),
        ("n.json", '["a\\u0000", "b"]', "control character"),
        ("n.yaml", "a: x\nb: X", "read the same"),
        ("n.yaml", "a: x\nb: y\na: z", "twice"),
        ("n.yaml", "a: {b: c}\nb: y", "not text"),
        ("n.yaml", "1.10: x\ntrue: y", "not text"),
        ("n.yaml", "a\nb", "must hold a list"),
        ("n.json", '{"a": "x", "b": "y", "a": "z"}', "'a' twice"),
        ("n.json", '["a", "b"', "not valid JSON"),
    ],
)
def test_bad_names_are_refused(empty, name, content, message):
    if content is not None:
        Path(name).write_text(content)
    with pytest.raises(logitcache.ConfigError, match=message):
        read(name)


@pytest.mark.parametrize(
    "names, settings, message",
    [
        ("a,b", {"templates": "a photo"}, "needs {}"),
        ("a,b", {"class_shares": {"a": 1}}, "lacks b"),
        ("a,b", {"class_shares": {"a": 1, "b": 1, "c": 1}}, "'c', which is no class"),
        ("a,b", {"class_shares": {"a": 1, "b": 0}}, "class_shares"),
        (None, {"templates": "a {}"}, "needs --class-names"),
        (None, {"class_shares": "equal"}, "needs --class-names"),
    ],
)
def test_bad_templates_and_shares_are_refused(names, settings, message):
    with pytest.raises(logitcache.ConfigError, match=message):
        read(names, **settings)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"cat": 1, "sea lion": 2, "dog": 0}'),
        ("a.json", '{"2": "cat", "3": "sea lion", "1": "dog"}'),
        ("a.json", '{"model_type": "vit", "id2label": {"0": "dog", "1": "cat", "2": "sea lion"}}'),
        ("a.json", '{"classes": ["dog", "cat", "sea lion"]}'),
        (
            "a.json",
            '{"images": [], "categories": [{"id": 9, "name": "sea lion"}, {"id": 1, "name": "dog"}, '
            '{"id": 3, "name": "cat"}]}',
        ),
        ("a.yaml", "path: ../pets\nnc: 3\nnames:\n  0: dog\n  1: cat\n  2: sea lion\n"),
        ("a.yaml", "names: {dog: null, cat: null, sea lion: null}"),
        ("a.txt", "0 dog\n1 cat\n2 sea lion\n"),
        ("a.txt", "1. dog\n2. cat\n3. sea lion\n"),
        ("a.txt", "0: dog\n1: cat\n2: sea lion\n"),
        ("a.txt", "[0] dog\n[1] cat\n[2] sea lion\n"),
        ("a.txt", "cat 1\ndog 0\nsea lion 2\n"),
        ("a.csv", "0,dog\n1,cat\n2,sea lion\n"),
        ("a.txt", "• dog\n• cat\n• sea lion\n"),
        ("a.md", "* dog\n* cat\n* sea lion\n"),
        ("a.txt", '"dog",\n"cat",\n“sea lion”\n'),
        ("a.txt", "'dog', 'cat', 'sea lion'"),
    ],
)
def test_names_are_found_in_lists_as_people_have_them(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    prompts = prompts_of(PromptConfig(class_names=tmp_path / name))
    assert prompts.names == ["dog", "cat", "sea lion"] and prompts.descriptions == [["dog"], ["cat"], ["sea lion"]]


@pytest.mark.parametrize(
    "names", [["1 star", "2 stars", "3 stars"], ["7 up", "cola"], ["type 1", "type 2"], ["0", "1"]]
)
def test_numbers_that_belong_to_the_names_stay(tmp_path, names):
    (tmp_path / "a.txt").write_text("\n".join(names))
    assert prompts_of(PromptConfig(class_names=tmp_path / "a.txt")).names == names


@pytest.mark.parametrize(
    "text",
    [
        '{"dog": 412, "cat": 380}',
        "train: a\nval: b\nnames: pets.names",
        '{"title": "pets", "labels": ["dog", "cat"]}',
        "names = ['dog', 'cat']",
        "3 dog\n17 cat",
        '{"0": ["n01440764", "tench"], "1": ["n01443537", "goldfish"]}',
    ],
)
def test_a_list_that_could_mean_two_things_is_refused(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(ConfigError, match="a.txt"):  # noqa: RUF043
        prompts_of(PromptConfig(class_names=tmp_path / "a.txt"))


def test_a_name_may_not_deny_another():
    for names in ("hat,not_hat", "Hotdog,NotHotdog", "with mask,without mask", "smoker,nonsmoker", "fire,no fire"):
        with pytest.raises(ConfigError, match="denies"):
            refuse_negations(prompts_of(PromptConfig(class_names=names)))
    for names in (
        "no entry sign,stop sign",
        "notebook,pen",
        "forget-me-not,rose",
        "do not enter,stop",
        {"hat": None, "not_hat": "a shirt"},
    ):
        refuse_negations(prompts_of(PromptConfig(class_names=names)))


def test_a_number_that_counts_things_stays_in_the_name(tmp_path):
    (tmp_path / "a.txt").write_text("1 star\n2 stars\n")
    assert prompts_of(PromptConfig(class_names=tmp_path / "a.txt")).names == ["1 star", "2 stars"]


def test_comments_titles_and_bare_numbers_are_no_classes(tmp_path):
    (tmp_path / "a.csv").write_text("# Exported: today\nred\ngreen\n")
    assert prompts_of(PromptConfig(class_names=tmp_path / "a.csv")).names == ["red", "green"]
    for name, text, cause in (("a.csv", "Report\n\nred\ngreen\nblue", "title"), ("a.yaml", "0:\n1: red", "no name")):
        (tmp_path / name).write_text(text)
        with pytest.raises(ConfigError, match=cause):
            prompts_of(PromptConfig(class_names=tmp_path / name))
