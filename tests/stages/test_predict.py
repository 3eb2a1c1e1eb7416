"""`predict`."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from support import cli, make_teacher

import logitcache
from logitcache.cli import main

PREDICT = ["predict", "--model", "teacher"]


def rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.parametrize("options", [[], ["--img-size", "40"], ["--set", "neighbours=5", "--set", "reference=data"]])
def test_it_agrees_with_eval(project, options):
    cli("eval", "--model", "teacher", "--data", "val", "--predictions", "eval.csv", *options)
    result = cli(*PREDICT, "--data", "val", "--output", "out.csv", "--topk", "2", "-b", "5", *options).json
    assert list(rows("out.csv")[0]) == ["path", "prediction", "confidence", "prediction_2", "confidence_2"]
    assert len(rows("out.csv")) == result["images"] == 12
    for expected, row, prediction in zip(rows("eval.csv"), rows("out.csv"), result["predictions"], strict=True):
        assert expected["path"] == row["path"] == prediction["key"]
        assert expected["prediction"] == row["prediction"] == prediction["classes"][0]
        assert prediction["probabilities"][0] == pytest.approx(float(expected["confidence"]), abs=1e-3)
        assert prediction["probabilities"][1] == pytest.approx(float(row["confidence_2"]), abs=1e-3)


def test_a_file_an_archive_a_split_folder_and_a_sequence_give_the_same(project):
    whole = cli(*PREDICT, "--data", "val", "--topk", "99").json["predictions"]
    expected = {Path(each["key"]).name: pytest.approx(each["probabilities"], abs=1e-5) for each in whole}
    assert all(sum(each["probabilities"]) == pytest.approx(1) for each in whole)
    shutil.copytree("val", "split/val")
    shutil.copytree("data", "split/train")
    for data, count in [
        (Path("val", whole[3]["key"]), 1),
        (shutil.make_archive("val", "zip", "val"), 12),
        ("split", 12),
    ]:
        predictions = cli(*PREDICT, "--data", data).json["predictions"]
        assert len(predictions) == count
        assert all(each["probabilities"] == expected[Path(each["key"]).name] for each in predictions)
    images = [Image.open(Path("val", each["key"])) for each in whole]
    result = logitcache.predict(logitcache.PredictConfig(model="teacher", data=images))
    assert [each.probabilities for each in result.predictions] == list(expected.values())


def test_unreadable_files_are_listed(project):
    Path("val/red/broken.jpg").write_bytes(b"no image")
    result = cli(*PREDICT, "--data", "val").json
    assert result["skipped"] == ["red/broken.jpg"] and len(result["predictions"]) == 12
    assert "broken.jpg" in cli(*PREDICT, "--data", "val/red/broken.jpg", status=1).json["message"]


def test_the_screen_has_english_names_and_no_control_characters(project):
    make_teacher("imagenet", 1000)
    next(Path("val/red").glob("*.jpg")).rename("val/red/\x1b[2J.jpg")
    options = ["predict", "--model", "imagenet", "--data", "val/red"]
    result = cli(*options).json
    first = result["predictions"][0]
    line = CliRunner().invoke(main, options, color=True).stdout.splitlines()[0]
    assert line.startswith("\\x1b[2J.jpg")
    assert f"{result['descriptions'][first['classes'][0]].split(',')[0]} {first['probabilities'][0]:.1%}" in line


def test_bad_requests_write_nothing(project):
    Path("list.csv").write_text(text := f"path\n{next(Path('val/red').iterdir())}\n")
    Path("nothing").mkdir()
    for options, message in [
        (["--data", "val", "--output", "out.json"], "--json"),
        (["--data", "list.csv", "--output", "list.csv"], "both output and data"),
        (["--data", "nothing", "--output", "out.csv"], "no images"),
        (["--data", "absent.jpg", "--output", "out.csv"], "no data"),
        (["--data", "val/red", "--output", "out.csv", "--set", "neighbours=3"], "reference"),
    ]:
        assert message in cli(*PREDICT, *options, status=2).json["message"]
    assert Path("list.csv").read_text() == text and not list(Path().glob("out.*"))


@pytest.mark.parametrize("last", [torch.nn.Softmax(1), torch.nn.Sigmoid()])
def test_a_module_that_gives_probabilities_is_not_squashed_twice(last):
    colours = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), last).train()
    model = logitcache.Teacher(colours, size=8, mean=[0] * 3, std=[1] * 3, classes=["red", "green", "blue"])
    config = logitcache.PredictConfig(model=model, data=[Image.new("RGB", (9, 9), (51, 0, 255))])
    (prediction,) = logitcache.predict(config).predictions
    assert prediction.classes == ["blue", "red", "green"] and colours.training
    assert prediction.probabilities == pytest.approx(last(torch.tensor([[1, 0.2, 0]]))[0].tolist(), abs=1e-5)


def test_a_file_gives_the_same_answers_with_and_without_torch(project):
    pytest.importorskip("onnxruntime")
    asked = ["predict", "--model", Path(__file__).parents[1] / "fixtures/models-0.2.0/float.onnx", "--data", "val"]
    for own, other in zip(*(cli(*asked, *more).json["predictions"] for more in ([], ["--device", "cpu"])), strict=True):
        assert own == other | {"probabilities": pytest.approx(other["probabilities"], abs=1e-5)}
