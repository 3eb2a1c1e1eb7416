"""What a run chooses when it is given no flags, and how it keeps to that."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support import (
    CLASSES,
    STUDENT,
    TINY,
    Command,
    assert_same_weights,
    at,
    cli,
    log_lines,
    make_images,
    make_teacher,
    on_ranks,
)

import logitcache
from logitcache.config.recipe import LARGE_DATA, DataFacts, Recipe, RecipeConfig
from logitcache.config.training import OutputConfig, TrainerConfig
from logitcache.data import copies
from logitcache.data.samples import ROW, Samples
from logitcache.models import students
from logitcache.models.model import Model
from logitcache.runtime.ranks import World
from logitcache.scoring import chance
from logitcache.text import read_yaml
from logitcache.training import defaults, validation_images
from logitcache.training.output.run_folder import RunFolder
from logitcache.training.step.optimization import Optimization

TRAIN = ["train", "--data", "data", "--output", "run"]
FINE_TUNE = ["distill", "--student", "backbone", "--val", "val", "--epochs", "2"]


@pytest.fixture
def backbone(project):
    """Trained features, under a head for other classes."""
    make_teacher("backbone", ["a", "b", "c", "d"], trained=True, seed=1)


def settings(run="run"):
    return next(iter(read_yaml(Path(run, "config.yaml")).values()))


def weights(run):
    return load_file(Path(run, "model/model.safetensors"))


def test_published_weights_are_taken_where_they_fit_and_the_data_is_small(monkeypatch):
    asked, create = [], timm.create_model

    def watched(name, pretrained, **arguments):
        asked.append(pretrained)
        return create(name, **arguments)

    def takes(name, images=100, **keys):
        asked.clear()
        students.build(
            name, CLASSES, logitcache.TrainConfig(model=name, data=".", **keys), DataFacts(images, 32, (1, 1), 0)
        )
        return any(asked)

    monkeypatch.setattr(timm, "create_model", watched)
    assert takes("test_resnet") and takes("test_resnet", model_kwargs={"drop_rate": 0.1})
    assert takes("test_resnet.r160_in1k", LARGE_DATA) and takes("test_resnet", LARGE_DATA, pretrained=True)
    assert not takes("test_resnet", LARGE_DATA) and not takes("test_resnet.r160_in1k", pretrained=False)
    assert not takes("resnet10t", model_kwargs=TINY) and not takes("mobilenetv2_035")


def test_weights_that_cannot_be_had_stop_the_run(project, monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", offline)
    assert "--no-pretrained" in cli("distill", "--student", "test_resnet", status=1).stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize("command", [FINE_TUNE[:3], ["train", "--model", "backbone", "--data", "data"]])
def test_the_floor_is_exported_if_training_does_not_beat_it(backbone, command):
    ruinous = ["--set", "recalibrate_bn=1", "--set", "lr=0.02", "--set", "weight_decay=45", "--set", "eval_metric=loss"]
    result = cli(*command, "--val", "val", "--epochs", "2", "--output", "run", *ruinous).json
    assert (result["best_epoch"], result["top1"], result["validation_images"]) == (0, 100, 12)
    assert result["loss"] == result["floor"] < log_lines("run", "validation")[-1]["loss"]
    before, after = load_file("backbone/model.safetensors"), weights("run")
    assert {name for name in before if not torch.equal(before[name], after[name])} == {"fc.weight", "fc.bias"}
    assert cli("eval", "--model", "run", "--data", "val").json["loss"] == pytest.approx(result["floor"], abs=1e-5)


def test_the_floor_is_the_optimum_of_a_penalised_regression(backbone):
    """The gradient of the loss on the plain images is then in line with the weights, and opposite to them."""
    cli(
        "train",
        "--model",
        "backbone",
        "--data",
        "data",
        "--epochs",
        "1",
        "--output",
        "run",
        "--set",
        "lr=1e-12",
        "--set",
        "freeze_bn=true",
    )
    model = timm.create_model("local-dir:run/model", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(Path("data").glob("*/*"))
    with torch.no_grad():
        features = model.forward_head(
            model.forward_features(torch.stack([transform(Image.open(p)) for p in paths])), True
        )
        truth = torch.eye(3)[[CLASSES.index(path.parent.name) for path in paths]] * 0.9 + 0.1 / 3
        gradient = (model.fc(features).softmax(1) - truth).T @ (features - features.mean(0))
    assert torch.cosine_similarity(gradient.flatten(), -model.fc.weight.flatten(), 0) > 0.9


def test_a_student_from_scratch_has_no_floor_and_an_absolute_rate(project):
    assert (
        cli("distill", "--student", "resnet10t", *STUDENT, "--val", "val", "--epochs", "1", "--output", "run").json[
            "floor"
        ]
        is None
    )
    assert settings()["lr"] == pytest.approx(8e-3 * (8 / 256) ** 0.5) and settings()["relative_lr"] is None


def test_each_tensor_moves_in_proportion_to_its_size_unless_a_rate_is_given(backbone):
    """Adam's first step moves each number by the rate."""
    before = load_file("backbone/model.safetensors")
    before["conv1.0.weight"] *= 64
    save_file(before, "backbone/model.safetensors")
    one_step = [*FINE_TUNE[:3], "--epochs", "1", "-b", "64", "--set", "warmup_epochs=0", "--set", "weight_decay=0"]
    cli(*one_step, "--output", "relative", "--set", "relative_lr=0.01", "--set", "freeze_bn=false")
    cli(*one_step, "--output", "absolute", "--set", "lr=0.001")
    for name in ("conv1.0.weight", "layer2.0.conv1.weight"):
        relative, absolute = (
            float((weights(run)[name] - before[name]).abs().max()) for run in ("relative", "absolute")
        )
        assert 0.8 < relative / (0.01 * before[name].square().mean().sqrt()) < 1.2
        assert absolute == pytest.approx(0.001, rel=0.02)
    assert (settings("absolute")["clip_grad"], settings("absolute")["freeze_bn"]) == (None, False)


@pytest.mark.parametrize(
    ("name", "size", "rate"), [("test_convnext", 96, 0.01), ("test_convnext", 128, 0.004), ("resnet10t", 128, 0.01)]
)
def test_a_network_without_batch_norm_gets_the_careful_rate_at_a_familiar_size(name, size, rate):
    model = Model(timm.create_model(name), name, (size, size), (0.5,), (0.5,), architecture=name)
    assert defaults.fine_tuning(TrainerConfig(), model, 2000, 32)["relative_lr"] == rate


def test_a_run_keeps_its_choices_when_the_defaults_change(backbone, monkeypatch):
    make_images("data", 100, seed=5)
    cli("save", "--teacher", "teacher", "--data", "data", "--cache", "new", "--epochs", "2")
    command = ["distill", "--student", "backbone", "--cache", "new", "--epochs", "3"]
    whole = cli(*command, "--output", "whole").json
    Command(*command, "--output", "run", prepare=at(Optimization, "update", 6, signal.SIGTERM)).wait(130)
    monkeypatch.setattr(defaults, "CAREFUL_RELATIVE_LR", 0.5)
    monkeypatch.setattr(defaults, "FEW_PICTURES", 0)
    monkeypatch.setattr(validation_images, "MOST_HELD_OUT", 2)
    resumed = cli(*command, "--output", "run").json
    assert (resumed["floor"], resumed["validation_images"]) == (whole["floor"], 13)
    assert [line["loss"] for line in log_lines("run")][-1] == [line["loss"] for line in log_lines("whole")][-1]
    assert "is complete" in cli("distill", "-c", "run/config.yaml").stderr
    assert "relative_lr: was" in cli(*command, "--output", "run", "--set", "relative_lr=0.1", status=2).stderr


def test_a_key_that_was_given_must_be_given_again(backbone):
    cli(*FINE_TUNE, "--output", "run", "--set", "freeze_bn=false")
    assert "freeze_bn: was False, now True" in cli(*FINE_TUNE, "--output", "run", status=2).stderr


def test_a_runs_settings_start_a_like_run_whose_rate_can_be_replaced(backbone):
    make_images("photos", 100, seed=5)
    cli("save", "--teacher", "teacher", "--data", "data", "--unlabelled", "photos", "--cache", "new", "--epochs", "1")
    first = cli("distill", "--student", "backbone", "--cache", "new", "--epochs", "1", "--output", "run").json
    again = cli("distill", "-c", "run/config.yaml", "--output", "again", "--set", "lr=1e-4").json
    assert (first["validation_images"], first["agreement_on"]) == (13, "validation")
    assert (again["validation_images"], again["floor"], settings("again")["lr"]) == (13, first["floor"], 1e-4)


def test_only_what_was_given_to_a_teachers_run_passes_on(project):
    cli(*TRAIN, "--model", "teacher", "--epochs", "1", "--set", "hflip=0")
    for name, style in (("mild", []), ("strong", ["-c", "imagenet-1k"])):
        cli("save", *style, "--teacher", "run", "--data", "data", "--cache", name, "--epochs", "0")
        recipe = cli("inspect", "--cache", name).json["recipe"]
        assert (recipe["hflip"], bool(recipe["aa"])) == (0, name == "strong")
    assert "has mild, you gave strong" in cli("save", "--cache", "mild", "--set", "augment=strong", status=3).stderr


@pytest.mark.slow
def test_ranks_fit_one_floor(backbone):
    alone = cli(*FINE_TUNE, "--output", "alone", "--set", "eval_metric=loss").json
    together = on_ranks(2, *FINE_TUNE, "--output", "together", "--set", "eval_metric=loss").json
    assert together["floor"] == pytest.approx(alone["floor"], rel=0.02)
    assert_same_weights("alone", "together", 0.05)


@pytest.mark.parametrize(("count", "held"), [(99, 0), (100, 10), (3068, 306), (50_000, 1000)])
def test_a_tenth_is_held_out_but_never_all_of_a_class(count, held, monkeypatch):
    rows = np.zeros(count, ROW)
    rows["hash"] = np.random.default_rng(0).integers(2**63, size=count)
    monkeypatch.setattr(copies, "MOST_IMAGES", 0)  # there are no files in which to look for near copies
    keys, lost = [str(n) for n in range(count)], np.zeros(count, bool)
    share = validation_images.default_share((Samples.of(rows, keys, ["a"] * count), ()), {"a": 0}, lost, False, None)
    assert (len(share.samples) if share else 0) == held
    if share:
        labels = ["rare" if n == share.mask.argmax() else "a" for n in range(count)]
        samples = Samples.of(rows, keys, labels)
        assert (
            len(validation_images.default_share((samples, ()), {"a": 0, "rare": 1}, lost, False, None).samples)
            == held - 1
        )


def test_the_student_is_validated_on_images_that_neither_model_learnt_from(project):
    make_images("data", 83, seed=5)
    taught = cli(*TRAIN, "--model", "teacher", "--epochs", "1")
    assert "Holding out 12 of 120" in taught.stderr and "epoch 1/1  loss" in taught.stderr and "top-1" in taught.stderr
    assert cli("save", "--teacher", "run", "--data", "data", "--cache", "new", "--epochs", "1").json["samples"] == 120
    cli("distill", "--student", "resnet10t", *STUDENT, "--cache", "new", "--epochs", "1", "--output", "student")
    held = [torch.load(max(Path(run, "checkpoints").iterdir()))["validation_images"] for run in ("run", "student")]
    assert len(held[0]) == 12 and torch.equal(*held)
    everything = cli(*TRAIN, "--model", "teacher", "--epochs", "1", "--val-fraction", "0", "--output", "all").json
    assert (everything["validation_images"], everything["top1"]) == (0, None)


def test_a_run_that_chose_its_length_and_learnt_nothing_fails(empty, monkeypatch):
    monkeypatch.setattr(defaults, "MAX_EPOCHS", 2)
    noise = np.random.default_rng(0)
    for n in range(400):
        Path("data", CLASSES[n % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(f"data/{CLASSES[n % 3]}/{n}.png")
    command = [*TRAIN, "--model", "resnet10t", *STUDENT, "-b", "64"]
    said = cli(*command, status=1).stderr
    assert "no better than chance" in said and "must_beat_chance=false" in said and not Path("run/model").exists()
    assert cli(*command, "--set", "must_beat_chance=false").json["validation_images"] == 40
    assert Path("run/model").exists() and cli(*command, "--epochs", "2").json


@pytest.mark.parametrize(
    ("score", "guess", "images", "fails"),
    [
        (0.1, 0.1, 300, True),
        (0.2, 0.1, 300, False),
        (0.1, 0.1, 20, False),
        (0.5, 0.5, 30, False),
        (0.53, 0.5, 200, True),
    ],
)
def test_chance_is_only_asserted_on_enough_images(score, guess, images, fails):
    assert bool(chance.failure(chance.Standing("top-1", score, guess, images), images)) == fails


def test_wide_pictures_are_seen_whole(empty):
    noise = np.random.default_rng(0)
    for split, count in (("train", 24), ("val", 10)):
        for name, n in ((name, n) for name in ("marked", "plain") for n in range(count)):
            pixels = noise.normal(128, 10, (72, 288, 3))
            pixels[:, :72] += (name == "marked") * np.array([72, -88, -88])
            Path("data", split, name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(f"data/{split}/{name}/{n}.png")
    assert cli(*TRAIN, "--model", "resnet10t", *STUDENT, "--epochs", "12").json["top1"] > 90
    assert json.loads(Path("run/model/config.json").read_text())["pretrained_cfg"]["crop_mode"] == "squash"


def test_the_recipe_suits_the_data():
    def recipe(count, **keys):
        return RecipeConfig(**keys).resolve_recipe(DataFacts(count, 300, (0.75, 1.5), 0), (224, 224))

    assert (
        recipe(1000).aa is None and recipe(1000).mixup * recipe(1000).mix_prob > 0 and recipe(1000).ratio == (0.56, 2)
    )
    assert recipe(LARGE_DATA) == Recipe(ratio=(0.56, 2)) and recipe(1000, augment="strong") == Recipe()
    assert recipe(1000, augment="plain").is_plain and not recipe(1000, augment="plain", hflip=0.5).is_plain


def test_labels_count_the_more_the_more_the_teacher_errs(project):
    def weight(teacher):
        cli(
            "save",
            "--teacher",
            teacher,
            "--data",
            "data",
            "--cache",
            f"{teacher}-cache",
            "--epochs",
            "3",
            "--set",
            "trust_teacher=true",
        )
        cli(
            "distill",
            "--student",
            "resnet10t",
            *STUDENT,
            "--cache",
            f"{teacher}-cache",
            "--epochs",
            "1",
            "--output",
            f"{teacher}-run",
        )
        return settings(f"{teacher}-run")["label_weight"]

    shutil.copytree("teacher", "confused")
    config = json.loads(Path("confused/config.json").read_text())
    Path("confused/config.json").write_text(json.dumps(config | {"label_names": ["blue", "red", "green"]}))
    assert weight("teacher") == 0 and weight("confused") == 16
    cli(
        "distill",
        "--student",
        "resnet10t",
        *STUDENT,
        "--cache",
        "confused-cache",
        "--epochs",
        "1",
        "--output",
        "run",
        "--set",
        "label_weight=0",
    )
    assert "labels" not in log_lines("run")[0]["losses"]


@pytest.mark.slow
@pytest.mark.parametrize("student", ["mobilenetv3_small_100", "convnext_atto"])
def test_a_student_with_published_weights_is_good_by_default(empty, student):
    """Release 0.2's defaults leave the MobileNet far under its floor here. It downloads the weights."""
    from logitcache.stages.demo import fashion

    fashion.unpack(Path("fashion"))
    for folder in Path("fashion/test").iterdir():
        for n, path in enumerate(sorted(folder.iterdir())[:70]):
            Path("data", "train" if n < 40 else "val", folder.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, Path("data", "train" if n < 40 else "val", folder.name))
    result = cli(*TRAIN, "--model", student, "--img-size", "64", "--epochs", "10").json
    last = log_lines("run", "validation")[-1]["top1"]
    assert result["floor"] > 62 and last > result["floor"] - 2 and result["top1"] > 72


@pytest.mark.parametrize(("floor", "last", "kept"), [(70, 88, 3), (70, 85, 2), (88, 87.9, 2), (95, 94, 0)])
def test_the_last_epoch_is_kept_unless_another_leads_by_more_than_luck(empty, floor, last, kept):
    folder = RunFolder(empty, OutputConfig(), World())
    for epoch, top1 in enumerate([floor, 80, 90, last]):
        folder.rank_epoch(epoch, {"top1": top1}, None, images=300 * (epoch == 3))
    assert folder.ranking[0]["epoch"] == kept


def test_the_former_last_epoch_of_a_longer_run_is_like_any_other(empty):
    folder = RunFolder(empty, OutputConfig(), World())
    for epoch, top1, images in [(0, 70, 0), (10, 90, 100), (15, 93, 0), (20, 89, 100)]:
        folder.rank_epoch(epoch, {"top1": top1}, None, images)
    assert [entry["epoch"] for entry in folder.ranking] == [20, 15, 10]


@pytest.mark.parametrize("command", ["train", "distill"])
def test_a_run_that_holds_out_its_own_images_is_not_resumed_with_others(project, command):
    make_images("many", 120, seed=3)
    given = ["train", "--model", "teacher", "--data", "many"]
    if command == "distill":
        cli("save", "--teacher", "teacher", "--data", "many", "--cache", "large", "--epochs", "1")
        given = ["distill", "--student", "resnet10t", *STUDENT, "--cache", "large"]
    assert cli(*given, "--output", "run", "--epochs", "1").json["validation_images"] == 12
    assert "other settings or data" in cli(*given, "--output", "run", "--epochs", "2", "--val", "val", status=2).stderr
