"""A .tflite classifier in MediaPipe's ImageClassifier. `.ci/mobile` runs these, with no network for its metrics."""

import importlib.util
import json
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from shipping_support import as_teacher, colour_net, export
from support import CLASSES, cli, make_images, picture
from torch import nn

import logitcache

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["litert_torch", "mediapipe"])), reason="needs litert_torch and mediapipe"
    ),
]
FILE = "model.tflite"
CENTRE = {"left": 7 / 30, "right": 23 / 30, "top": 0, "bottom": 1}


def make_photos(height=16, width=30):
    Path("photos").mkdir()
    generator = np.random.default_rng(0)
    for number in range(6):
        picture(generator, number % 3, height, width).save(f"photos/{number}.png")


def linear_net(weight, classes):
    """Its logits are `weight` times the mean colour. Of the default photos, `predict` shows it the box `CENTRE`."""
    head = nn.Linear(3, len(weight), bias=False)
    head.weight.data = torch.tensor(weight, dtype=torch.float32)
    return replace(as_teacher(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)), classes=classes)


def in_mediapipe(box=None, **options):
    """Each photo's categories, from the first output."""
    import mediapipe as mp

    vision = mp.tasks.vision
    region = vision.ImageProcessingOptions(box and mp.tasks.components.containers.RectF(**box))
    settings = vision.ImageClassifierOptions(mp.tasks.BaseOptions(FILE), **options)
    with vision.ImageClassifier.create_from_options(settings) as classifier:
        photos = [
            mp.Image(mp.ImageFormat.SRGB, np.array(Image.open(path))) for path in sorted(Path("photos").iterdir())
        ]
        return [classifier.classify(photo, region).classifications[0].categories for photo in photos]


def assert_as_predicted(found, model=FILE, int8=False):
    """MediaPipe has its own build of LiteRT, whose int8 kernels may round the other way."""
    expected = logitcache.predict(logitcache.PredictConfig(model=model, data="photos", topk=100)).predictions
    error = 0.02 if int8 else 1e-5
    for categories, prediction in zip(found, expected, strict=True):
        scores = {each.category_name: each.score for each in categories}
        assert categories[0].category_name == prediction.classes[0]
        assert scores == pytest.approx(dict(zip(prediction.classes, prediction.probabilities)), abs=error)


def squashing(folder, size):
    config = json.loads((path := Path(folder, "config.json")).read_text())
    config["pretrained_cfg"] |= {"crop_mode": "squash", "crop_pct": 1.0, "input_size": [3, *size]}
    path.write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("int8", [False, True])
def test_it_gives_the_answers_of_predict(project, int8):
    export(squashing("teacher", (32, 48)), FILE, int8=int8, data="data")
    make_photos(32, 48)
    assert_as_predicted(in_mediapipe(), int8=int8)
    assert {each.category_name for found in in_mediapipe(category_allowlist=["red"]) for each in found} == {"red"}

    for path in Path("photos").iterdir():
        Image.open(path).resize((150, 200)).save(path)
    expected = cli("predict", "--model", FILE, "--data", "photos").json["predictions"]
    for (best, *_), prediction in zip(in_mediapipe(), expected, strict=True):
        assert best.category_name == prediction["classes"][0]
        assert best.score == pytest.approx(prediction["probabilities"][0], abs=0.05)


def test_a_grey_model_with_a_centre_crop_needs_only_a_region_of_interest(empty):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(1, 3, 16), nn.Flatten())
    model = logitcache.Teacher(module, 16, mean=[0.4], std=[0.2], classes=CLASSES)
    export(model, FILE)
    make_photos()
    assert_as_predicted(in_mediapipe(CENTRE), model)


def test_tags_get_their_sigmoids(empty):
    export(linear_net(4 * np.eye(3), CLASSES), FILE, task="multilabel")
    make_photos()
    assert_as_predicted(found := in_mediapipe(CENTRE))
    assert all(sum(each.score for each in categories) > 2 for categories in found)


@pytest.mark.parametrize("classes", [["red"], ["other", "red"], None])
def test_a_lone_logit_gives_two_classes(empty, classes):
    export(linear_net([[8, -4, -4]], classes), FILE)
    make_photos()
    assert_as_predicted(found := in_mediapipe(CENTRE))
    assert [categories[0].index for categories in found] == [1, 0, 0] * 2


def test_the_first_of_tied_int8_classes_wins(empty):
    make_images("data", 24)
    model = linear_net(np.tile(4 * np.eye(3), (10, 1)), [*CLASSES, *(f"tie {number}" for number in range(27))])
    export(model, FILE, int8=True, data="data", allow_unjudged=True, max_loss=100)
    make_photos()
    assert_as_predicted(found := in_mediapipe(CENTRE), int8=True)
    assert all([each.index // 3 for each in categories[:10]] == list(range(10)) for categories in found)


def test_odd_names_keep_their_places(empty):
    names = ["two\r\nlines", "crème, 寿司 🍣", ' "a/b" ', "nul\0", "not utf-8 \udcff", "last"]
    export(linear_net(np.ones((6, 3)), names), FILE)
    make_photos()
    shown = {each.index: each.category_name for each in in_mediapipe()[0]}
    assert shown == dict(enumerate(["two  lines", *names[1:3], "nul ", "not utf-8 ?", "last"]))
    assert json.loads(zipfile.ZipFile(FILE).read("metadata.json"))["classes"] == names


def test_the_metadata_follows_the_schema_and_the_weights_stay_aligned(empty):
    from mediapipe.tasks.metadata import metadata_schema_py_generated as metadata
    from mediapipe.tasks.metadata import schema_py_generated as schema

    export(colour_net(), FILE)
    data = np.fromfile(FILE, np.uint8)
    model = schema.ModelT.InitFromObj(schema.Model.GetRootAs(data))
    assert {(each.data.ctypes.data - data.ctypes.data) % 16 for each in model.buffers if each.data is not None} == {0}
    (own,) = [model.buffers[each.buffer].data for each in model.metadata if each.name == b"TFLITE_METADATA"]
    (graph,) = metadata.ModelMetadataT.InitFromObj(metadata.ModelMetadata.GetRootAs(own)).subgraphMetadata
    (image,) = graph.inputTensorMetadata
    assert image.content.contentProperties.colorSpace == metadata.ColorSpaceType.RGB
    assert (*image.processUnits[0].options.mean, *image.processUnits[0].options.std) == (0, 1)
    assert [each.name for each in graph.outputTensorMetadata] == [b"probabilities", b"logits"]


@pytest.mark.parametrize("kind", ["headless", "video"])
def test_other_models_keep_the_plain_form(empty, kind):
    from ai_edge_litert.interpreter import Interpreter

    if kind == "video":
        model = logitcache.Teacher(nn.Sequential(nn.Flatten(), nn.Linear(2 * 3 * 16 * 16, 3)), 16, frames=2)
    else:
        model = replace(colour_net(layers=1), headless=True, classes=None)
    export(model, FILE)
    interpreter = Interpreter(FILE)
    assert interpreter.get_signature_list() == {"serving_default": {"inputs": ["args_0"], "outputs": ["output_0"]}}
    assert list(interpreter.get_input_details()[0]["shape"][-3:]) == [3, 16, 16]
