"""Teachers from class names."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import STUDENT, cli, kinds, views
from text_image import make_text_image, zero_shot_probabilities

import logitcache
from logitcache.cache.manifest import Manifest
from logitcache.models.teachers import text_tower

NAMES = ["--class-names", "red,green,blue,yellow"]
SAVE = ["save", "--teacher", "towers", "--unlabelled", "data", "--cache", "new", "--epochs", "1"]


@pytest.fixture
def towers(project):
    make_text_image("towers")


def by_name(predictions, names):
    return torch.tensor([[dict(zip(p["classes"], p["probabilities"]))[name] for name in names] for p in predictions])


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_the_head_is_the_mean_of_the_sentences_as_transformers_embeds_them(project, family):
    make_text_image("towers", family)
    for path in Path("val").glob("*/*"):  # at the model's size, so that no resizing comes between the two
        Image.open(path).resize((32, 32)).save(path)
    Path("names.yaml").write_text("red: [Rose, dark red]\ngreen:\nblue: sky\n")
    options = ["--model", "towers", "--class-names", "names.yaml", "--data", "val"]
    options += ["--set", "templates=['a photo of {}', 'a {} thing .']"]
    predictions = cli("predict", *options).json["predictions"]
    described = [["rose", "dark red"], ["green"], ["sky"]]
    sentences = [[form % text for text in own for form in ("a photo of %s", "a %s thing .")] for own in described]
    expected = zero_shot_probabilities("towers", [Path("val", p["key"]) for p in predictions], sentences)
    assert expected.std(0).min() > 1e-3
    torch.testing.assert_close(by_name(predictions, ["red", "green", "blue"]), expected, atol=1e-4, rtol=0)
    right = [p["classes"][0] == p["key"].split("/")[0] for p in predictions]
    assert cli("eval", *options).json["top1"] == pytest.approx(100 * sum(right) / len(right))


def test_the_cache_remembers_the_head(towers):
    Path("names.txt").write_text("red\ngreen\nblue\nyellow\n")
    cli(*SAVE, "--class-names", "names.txt", "--topk", "2")
    Path("names.txt").unlink()
    for path in Path("towers").glob("tokenizer*"):  # so the head cannot be made again
        path.unlink()
    Path("new/head.bin").unlink()
    assert cli("save", "--cache", "new", "--epochs", "2").json["new_records"] == 37
    assert cli("check", "--cache", "new").json["error"] < 1e-3
    cache = logitcache.Cache("new")
    assert cache.classes == ["red", "green", "blue", "yellow"] and Manifest.read(Path("new")).format == 2
    batch = next(iter(cache.loader(0)))
    assert not torch.allclose(batch.soft_targets(tail="shaped"), batch.soft_targets(tail="flat"))
    cli("distill", "--student", "resnet10t", *STUDENT, "--cache", "new", "--live", "--epochs", "1", "--output", "run")
    assert json.loads(Path("run/model/config.json").read_text())["label_names"] == cache.classes


@pytest.mark.parametrize(
    "change, message",
    [
        (["--class-names", "red,green,blue"], "without yellow"),
        (["--class-names", "green,red,blue,yellow"], "another order"),
        (["--set", "class_names={red: rose, green: , blue: , yellow: }"], "'red' was described as"),
        (["--set", "templates=a dark {}"], "the templates were"),
        (["--set", "class_shares=equal"], "the shares were"),
        (["--teacher", "teacher"], "only one of the two"),
    ],
)
def test_changed_prompts_are_another_teacher(towers, change, message):
    cli(*SAVE, *NAMES)
    assert cli(*SAVE, *NAMES).json["new_records"] == 0
    assert message in cli("save", "--cache", "new", "--epochs", "2", *change, status=3).json["message"]
    assert message in kinds("--cache", "new", *change)["different_teacher"]
    assert logitcache.Cache("new").complete_epochs == [0]


def test_another_text_tower_is_another_teacher(towers):
    from safetensors.torch import load_file, save_file

    cli(*SAVE, *NAMES)
    state = load_file("towers/model.safetensors")
    state["text_model.head.bias"] += 0.01
    save_file(state, "towers/model.safetensors", {"format": "pt"})
    assert "weights" in kinds("--cache", "new")["different_teacher"]


def test_named_classes_need_no_folder(towers):
    cli("save", "--teacher", "towers", *NAMES, "--data", "data", "--cache", "new", "--epochs", "1")
    cache = logitcache.Cache("new")
    batch = next(iter(cache.loader(0)))
    assert len(cache.classes) == 4
    assert [cache.classes[n] for n in batch.labels] == [cache.keys[n].split("/")[0] for n in batch.samples]


def test_known_shares_are_met(towers):
    shares = ["--set", "class_shares={red: 5, green: 3, blue: 1, yellow: 1}"]
    options = ["--model", "towers", *NAMES, *shares, "--topk", "4"]
    predictions = cli("predict", *options, "--data", "data").json["predictions"]
    expected = torch.tensor([0.5, 0.3, 0.1, 0.1])
    torch.testing.assert_close(by_name(predictions, NAMES[1].split(",")).mean(0), expected, atol=1e-3, rtol=0)
    assert "too few" in cli("predict", *options, "--data", "val/red", status=2).json["message"]
    plain = ["-c", "from-names", "--set", "scale=[0.9, 1]", "--set", "color_jitter=0"]
    cli(*SAVE, *NAMES, *shares, *plain)
    torch.testing.assert_close(views("new", 0)[1].mean(0), expected, atol=0.06, rtol=0)
    cli("check", "--cache", "new")
    assert cli(*SAVE, *NAMES, *shares, *plain, "--epochs", "2").json["new_records"] == 37


def test_plan_prints_a_command_that_keeps_the_prompts(towers):
    options = ["--teacher", "towers", "--unlabelled", "data", "--epochs", "1", "--set", "cache=new"]
    command = cli("plan", *options, *NAMES, "--set", "templates=a dark {}").json["command"]
    cli(*shlex.split(command)[1:])
    assert Manifest.read(Path("new")).teachers[0].prompts.texts()[3] == ["a dark yellow"]


def test_names_reach_the_member_of_an_ensemble_that_reads_them(towers):
    cli(*SAVE, "--teacher", "teacher", "--class-names", "red,green,blue")
    assert [bool(info.prompts) for info in Manifest.read(Path("new")).teachers] == [True, False]
    cli("check", "--cache", "new")


def test_missing_and_misplaced_names_are_explained(towers):
    assert "--class-names" in cli(*SAVE, status=2).json["message"]
    assert "--class-names" in cli("plan", "--teacher", "towers", "--data", "data", status=2).json["message"]
    assert "--class-names" in cli("predict", "--model", "towers", "--data", "val/red", status=2).json["message"]
    assert "--class-names" in cli("eval", "--model", "towers", "--data", "val").stderr
    for command in (["save", "--cache", "new", "--teacher"], ["eval", "--model"], ["predict", "--model"]):
        assert "CLIP or SigLIP" in cli(*command, "teacher", *NAMES, "--data", "val", status=2).json["message"]
    assert "-c probe" in cli("train", "--model", "towers", *NAMES, "--data", "val", status=2).json["message"]
    assert "Shorten it" in cli(*SAVE, "--class-names", "red," + "dark " * 20, status=2).json["message"]
    for path in Path("towers").glob("tokenizer*"):
        path.unlink()
    with pytest.raises(logitcache.LogitcacheError, match="okenizer"):
        logitcache.predict(logitcache.PredictConfig(model="towers", class_names=["red", "blue"], data="val"))
    assert not Path("new").exists()


def test_the_text_tower_is_loaded_only_for_new_sentences_or_new_weights(project, monkeypatch):
    make_text_image("towers", "siglip")
    loaded, original = [], text_tower.from_pretrained
    monkeypatch.setattr(
        text_tower, "from_pretrained", lambda kind, *a, **k: loaded.append(kind) or original(kind, *a, **k)
    )

    def asked(names):
        loaded.clear()
        return cli("predict", "--model", "towers", "--class-names", names, "--data", "val").json["predictions"]

    first = asked("red,green")
    assert asked("red,green") == first and not loaded
    assert asked("red,blue") != first and loaded == ["AutoModel", "AutoTokenizer"]
    make_text_image("towers", "clip")
    assert asked("red,green") != first and loaded
