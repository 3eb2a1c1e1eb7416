"""Teachers from a few labels."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from support import CLASSES, cli, make_images, make_teacher
from text_image import make_backbone, make_text_image

import logitcache
from logitcache.training import logistic

PROBE = ["train", "-c", "probe", "--output", "probe"]


def blobs(count, noise, seed):
    """Three Gaussian classes, with the true posterior of each point."""
    generator, labels, means = torch.Generator().manual_seed(seed), torch.arange(count) % 3, torch.eye(3, 8)
    points = means[labels] + noise * torch.randn(count, 8, generator=generator)
    return 50 + 7 * points, labels, (points @ means.T / noise**2).softmax(1)


def problem(features, labels, prior=None):
    prior = torch.zeros(len(labels), 3) if prior is None else prior
    return logistic.Problem(features, labels, torch.ones(len(labels)), prior)


def test_the_solution_is_that_of_plain_gradient_descent():
    features, labels, _ = blobs(30, 0.7, 0)
    features, prior = (features - 50) / 7, torch.randn(30, 3, generator=torch.Generator().manual_seed(1))
    rows = torch.zeros(3, 8)
    for _ in range(1000):
        errors = (prior + features @ rows.T).softmax(1) - torch.eye(3)[labels]
        rows -= 0.5 * (errors.T @ features / 30 + 0.1 * rows)
    torch.testing.assert_close(logistic.solve(problem(features, labels, prior), 0.1), rows, atol=2e-3, rtol=0)


def test_the_fit_is_calibrated_and_knows_its_accuracy():
    features, labels, _ = blobs(600, 0.7, 0)
    fit = logistic.fit(problem(features, labels), 0)
    fresh, truth, posterior = blobs(3000, 0.7, 1)
    probabilities = ((fresh @ fit.weight.T + fit.bias) / fit.temperature).softmax(1)
    assert (probabilities - posterior).abs().mean() < 0.05
    held_out = (fit.held_out_labels == fit.held_out_predictions).float().mean()
    assert abs(held_out - (probabilities.argmax(1) == truth).float().mean()) < 0.04


def test_memorised_noise_is_not_reported_as_accuracy():
    features = torch.randn(60, 200, generator=torch.Generator().manual_seed(0))
    fit = logistic.fit(problem(features, torch.arange(60) % 3), 0)
    assert len(fit.held_out_labels) == 60 and (fit.held_out_labels == fit.held_out_predictions).float().mean() < 0.55


def test_a_good_prior_is_kept_even_for_a_class_with_no_image():
    features, labels, posterior = blobs(18, 0.4, 0)
    fit = logistic.fit(problem(features, labels, posterior.log()).take(labels < 2), 0)
    fresh, truth, posterior = blobs(900, 0.4, 1)
    right = (posterior.log() + fresh @ fit.weight.T + fit.bias).argmax(1) == truth
    assert right.float().mean() > 0.88 and right[truth == 2].float().mean() > 0.8


@pytest.mark.parametrize("kind", ["timm", "transformers", "classifier", "clip"])
def test_a_probe_is_an_ordinary_teacher(project, kind):
    names = []
    if kind == "timm":
        make_teacher("backbone", 7)
    elif kind == "clip":
        make_text_image("backbone", "clip")
        names = ["--class-names", "red,green,blue"]
    else:
        make_backbone("backbone", classifier=kind == "classifier")
    result = cli(*PROBE, "--model", "backbone", *names, "--data", "data", "--val", "val").json
    shutil.rmtree("backbone")
    assert result["cross_validated_top1"] > 80 and result["cross_validated_images"] == 37 and result["top1"] > 80
    scores = cli("eval", "--model", "probe", "--data", "val").json
    assert scores["loss"] == pytest.approx(result["loss"], abs=1e-3)
    cli("save", "--teacher", "probe", "--unlabelled", "data", "--cache", "new", "--epochs", "1", "--topk", "2")
    cli("check", "--cache", "new")
    assert sorted(logitcache.Cache("new").classes) == CLASSES and Path("new/head.bin").exists()
    again = cli("train", "-c", "probe", "--model", "probe", "--data", "val", "--output", "again").json
    assert again["cross_validated_images"] == 12
    if kind == "transformers":
        pytest.importorskip("onnxruntime")
        cli("export", "--model", "probe", "--output", "probe.onnx")
        exported = cli("eval", "--model", "probe.onnx", "--data", "val").json
        assert exported["loss"] == pytest.approx(scores["loss"], abs=1e-3)


def test_plain_timm_loads_a_probe_on_a_timm_backbone(project):
    cli(*PROBE, "--model", "teacher", "--data", "data")
    model = timm.create_model("local-dir:probe/model", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    path = next(Path("val/red").iterdir())
    expected = model(transform(Image.open(path))[None]).softmax(1)[0].sort(descending=True).values
    (prediction,) = cli("predict", "--model", "probe", "--data", path).json["predictions"]
    assert prediction["classes"][0] == "red" and prediction["probabilities"] == pytest.approx(
        expected.tolist(), abs=1e-4
    )


def test_it_names_the_classes_that_it_confuses(project):
    Path("data/crimson").mkdir()
    for path in sorted(Path("data/red").iterdir())[::2]:
        path.rename(Path("data/crimson", path.name))
    result = cli(*PROBE, "--model", "teacher", "--data", "data").json
    assert {result["confusions"][0][key] for key in ("label", "prediction")} == {"red", "crimson"}
    mistakes = sum(each["images"] for each in result["confusions"])
    assert result["cross_validated_top1"] == pytest.approx(100 * (37 - mistakes) / 37)


def test_one_image_a_class_is_used_but_not_tested(project):
    make_images("few", 3)
    shutil.copy("few/red/0-2.jpg", "few/red/copy.jpg")
    run = cli(*PROBE, "--model", "teacher", "--data", "few", "--val", "val")
    assert run.json["cross_validated_top1"] is None and "neither tested" in run.stderr and run.json["top1"] > 80


def test_a_probe_is_never_overwritten(project):
    first = cli(*PROBE, "--model", "teacher", "--data", "data", "--epochs", "3", "--set", "lr=0.1")
    assert "ignores epochs, lr" in first.stderr
    assert cli(*PROBE, "--model", "teacher", "--data", "data").json == first.json
    assert "differs in images" in cli(*PROBE, "--model", "teacher", "--data", "val", status=2).json["message"]
    cli("train", "--model", "teacher", "--data", "data", "--output", "probe", status=2)
    shutil.copytree("teacher", "other/model")
    assert "another run" in cli(*PROBE, "--model", "teacher", "--data", "val", "--output", "other", status=2).stderr


def test_what_cannot_be_probed_is_refused(project):
    make_text_image("towers")
    for options, message in [
        (["--model", "teacher", "--data", "data/red"], "two classes or more"),
        (["--model", "teacher", "--data", "data", "--class-names", "red,green,blue"], "CLIP or SigLIP"),
        (["--model", "towers", "--data", "data", "--class-names", "red,green"], "lacks: blue"),
        (["--model", "py:torch.nn:Flatten", "--data", "data"], "timm or transformers"),
    ]:
        assert message in cli(*PROBE, *options, status=2).json["message"]
    assert not Path("probe").exists()


def test_the_list_to_label_ranks_by_doubt_and_feeds_a_probe(project):
    plain = ["--epochs", "2", "--set", "topk=3", "--set", "mix_prob=0"]
    cli("save", *plain, "--teacher", "teacher", "--unlabelled", "data", "--cache", "new")
    assert cli("inspect", "--cache", "new", "--html", "out/page.html").json["written"][1] == "out/page.to-label.csv"
    page = Path("out/page.html").read_text()
    assert all(f"<h3>{name} <small>1" in page for name in CLASSES) and "Images to label next" in page
    rows = list(csv.DictReader(Path("out/page.to-label.csv").read_text().splitlines()))
    cache, mean = logitcache.Cache("new"), torch.zeros(37, 3)
    for batch in (batch for epoch in (0, 1) for batch in cache.loader(epoch)):
        mean[batch.samples] += batch.soft_targets() / 2
    expected = {f"../data/{key}": row for key, row in zip(cache.keys, mean)}
    assert [float(row["probability"]) for row in rows] == pytest.approx(sorted(mean.amax(1).tolist()), abs=2e-3)
    assert all(row["suggestion"] == CLASSES[expected[row["path"]].argmax()] for row in rows)

    with open("out/page.to-label.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows([*(row | {"label": Path(row["path"]).parent.name} for row in rows[:25]), *rows[25:]])
    assert "left as it is" in cli("inspect", "--cache", "new", "--html", "out/page.html").stderr
    cli("inspect", "--cache", "new", "--to-label", "out/page.to-label.csv", status=2)
    assert cli(*PROBE, "--model", "teacher", "--data", "out/page.to-label.csv").json["cross_validated_images"] >= 24


def test_one_label_changes_nothing():
    fit = logistic.fit(logistic.Problem(torch.ones(1, 4), torch.tensor([1]), torch.ones(1), torch.ones(1, 3)), 0)
    assert not fit.weight.any() and not fit.bias.any()


def test_a_published_backbone_is_named_and_proved_and_not_copied(project, monkeypatch):
    pytest.importorskip("transformers")
    commit, repository = "a" * 40, Path("hub/models--some--towers").absolute()
    make_text_image(repository / "snapshots" / commit, "siglip")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    fitted = cli(
        "train", "-c", "probe", "--model", "hf-hub:some/towers", "--data", "data", "--val", "val", "--output", "p"
    )
    config = json.loads(Path("p/model/config.json").read_text())
    assert config["backbone"]["model"] == f"hf-hub:some/towers@{commit}" and not Path("p/model/backbone").exists()
    for name, head in {"named": ["--class-names", "a,blue,red"], "bare": ["-c", "embeddings", "--topk", 0]}.items():
        cli("save", "--teacher", "hf-hub:some/towers", "--unlabelled", "data", "--cache", name, "--epochs", 1, *head)
        repository.rename("away")  # `--from` needs no backbone
        cli("save", "--from", name, "--teacher", "p", "--cache", f"{name}-probed")
        Path("away").rename(repository)
        assert cli("check", "--cache", f"{name}-probed").json["error"] < 1e-3
    make_text_image("others", seed=1)
    cli("save", "--teacher", "others", "--unlabelled", "data", "--cache", "o", "--epochs", 1, *head)
    assert "another backbone" in cli("save", "--from", "o", "--teacher", "p", "--cache", "no", status=3).stderr
    (repository / "refs/main").write_text("b" * 40)
    assert cli("eval", "--model", "p", "--data", "val").json["loss"] == pytest.approx(fitted.json["loss"], rel=1e-4)
    config["backbone"]["weights"] = "0" * 16
    Path("p/model/config.json").write_text(json.dumps(config))
    assert "other weights" in cli("eval", "--model", "p", "--data", "val", status=2).stderr
