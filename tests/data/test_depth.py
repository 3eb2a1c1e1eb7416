"""Images of more than 8 bits are never nearly black or clipped in silence."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from support import CLASSES, STUDENT, cli, views

import logitcache
from logitcache.config.data import DataConfig
from logitcache.config.runtime import RuntimeConfig
from logitcache.data import discovery
from logitcache.data.index import index
from logitcache.data.media import decode, images
from logitcache.models.model import Model

RAMP = np.tile(np.linspace(0, 1, 16), (4, 1))
COLOUR = np.stack([RAMP, RAMP / 2, RAMP * 0], 2)


def scaled(values, low, high, dtype):
    return (low + values * (high - low)).astype(dtype)


FORMS = {
    "12 bits in a PNG": (lambda: Image.fromarray(scaled(RAMP, 0, 4095, "u2")).save("d/a.png"), RAMP, (0, 4095)),
    "signed TIFF": (lambda: Image.fromarray(scaled(RAMP, -1000, 3000, "i4")).save("d/a.tif"), RAMP, (-1000, 3000)),
    "float TIFF": (lambda: Image.fromarray(scaled(RAMP, 0, 900, "f4")).save("d/a.tif"), RAMP, (0, 900)),
    "dim float TIFF": (lambda: Image.fromarray(scaled(RAMP, 0, 3, "f4")).save("d/a.tif"), RAMP, (0, 3)),
    "colour PNG": (lambda: cv2.imwrite("d/a.png", scaled(COLOUR[..., ::-1], 0, 1023, "u2")), COLOUR, (0, 1023)),
    "colour TIFF": (lambda: cv2.imwrite("d/a.tif", scaled(COLOUR[..., ::-1], 0, 4095, "u2")), COLOUR, (0, 4095)),
    "array": (lambda: np.savez("d/a.npz", images=scaled(COLOUR[None], -1, 1, "f8")), COLOUR, (-1, 1)),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_refusal_suggests_the_range_that_shows_the_picture(empty, capsys, form):
    write, expected, pixel_range = FORMS[form]
    Path("d").mkdir()
    write()
    with pytest.raises(logitcache.ConfigError) as refusal:
        index(discovery.listings_of(Path("d"), []), RuntimeConfig())
    assert f"pixel_range={list(pixel_range)}" in str(refusal.value)
    listings = discovery.listings_of(Path("d"), [], DataConfig(pixel_range=pixel_range))
    samples = index(listings, RuntimeConfig()).samples
    assert "warning" not in capsys.readouterr().err
    sample = discovery.roots_of(listings), samples.keys[0], samples.rows[0]
    for pixels in (np.asarray(images.whole(*sample)), images.decoded(*sample, (4, 16))):
        assert np.abs(pixels - 255 * np.atleast_3d(expected)).max() <= 1


def test_the_full_16_bits_need_no_setting(empty, capsys):
    Image.fromarray(scaled(RAMP, 0, 65535, "u2")).save("a.png")
    index(discovery.listings_of(Path("."), []), RuntimeConfig())
    assert "warning" not in capsys.readouterr().err


def test_caches_and_models_remember_the_range(project):
    for path in [*Path("data").glob("*/*"), *Path("val").glob("*/*")]:
        Path("deep", "train" if path.parts[0] == "data" else "val", path.parent.name).mkdir(parents=True, exist_ok=True)
        target = Path("deep", "train" if path.parts[0] == "data" else "val", path.parent.name, f"{path.stem}.png")
        cv2.imwrite(str(target), np.asarray(Image.open(path))[..., ::-1].astype("u2") * 16)
    save = ["save", "--teacher", "teacher", "--data", "deep", "--cache", "new", "--epochs", "1", "-c", "gentle"]
    assert "pixel_range=[0, 4095]" in cli(*save, status=2).stderr
    assert cli(*save, "--set", "pixel_range=[0, 4095]").json["teacher_top1"] > 85
    assert views("new", 0)[0].max() > 200 and cli("check", "--cache", "new").json["ok"]
    assert "pixel_range" in cli("check", "--cache", "new", "--set", "pixel_range=[0, 9]", status=3).stdout
    runs = {
        "distilled": ["distill", "--student", "resnet10t", "--cache", "new"],
        "trained": ["train", "--model", "resnet10t", "--data", "deep", "--set", "pixel_range=[0, 4095]"],
    }
    for name, command in runs.items():
        trained = cli(*command, *STUDENT, "--epochs", "1", "--output", name)
        scored = cli("eval", "--model", f"{name}/model", "--data", "deep")
        assert "nearly black" not in trained.stderr + scored.stderr
        assert scored.json["loss"] == pytest.approx(trained.json["loss"], rel=1e-3)
    cli(
        "save",
        "--teacher",
        "trained/model",
        "--data",
        "deep",
        "--cache",
        "own",
        "--epochs",
        "1",
        "--set",
        "trust_teacher=true",
    )
    assert views("own", 0)[0].max() > 200 and logitcache.Cache("own").classes == CLASSES


def transparent(kind):
    generator = np.random.default_rng(0)
    pixels = np.dstack([generator.integers(0, 120, (40, 50, 3)), np.zeros((40, 50))]).astype("uint8")
    if kind in ("white shape", "dark shape"):
        pixels[10:25, 5:30, 3] = 255
    if kind == "white shape":
        pixels[..., :3] = 255
    if kind == "infrared":
        pixels[..., 3] = generator.integers(20, 90, (40, 50))
    if kind == "soft ink":
        pixels[..., :3], pixels[..., 3] = 0, generator.integers(20, 200, (40, 50))
    return pixels


@pytest.mark.parametrize("kind", ["white shape", "dark shape", "infrared", "unset", "soft ink", "16 bits", "float"])
@pytest.mark.parametrize(("size", "mode"), [([24, 24], "center"), ([20, 30], "center"), ([20, 30], "squash")])
def test_no_picture_is_lost_and_the_manual_prepares_it_as_predict_does(empty, kind, size, mode):
    pixels = transparent(kind)
    colours, cover = pixels[..., :3].astype(float), pixels[..., 3:] / 255
    expected = {"white shape": colours * cover, "infrared": colours, "unset": colours}
    expected = expected.get(kind, colours * cover + 255 * (1 - cover))
    if kind in ("16 bits", "float"):
        expected = colours[..., :1] + 100
        pixels = (
            (expected[..., 0] * 257).astype("uint16")
            if kind == "16 bits"
            else (expected[..., 0] / 255).astype("float32")
        )
    Image.fromarray(pixels).save("a.tif")
    data = Path("a.tif").read_bytes()
    header = decode.examine(data)
    whole = decode.open_rgb(data, None, header.detail)
    assert np.abs(np.asarray(whole) - expected).max() <= 1
    np.testing.assert_array_equal(decode.decode(data, header, (40, 50)), whole)
    if header.detail:  # a sample list of an earlier cache does not mark it
        assert np.asarray(decode.open_rgb(data)).min() > 150

    page = (Path(__file__).parents[2] / "docs/shipping.md").read_text()
    exec(next(code for code in page.split("```python")[1:] if "def prepare" in code).partition("```")[0], manual := {})
    about = {"interpolation": "bicubic", "crop_pct": 0.9, "crop_mode": mode}
    ours = Model(None, "", tuple(size), (0,), (1,), **about).image_transform()(whole)
    np.testing.assert_array_equal(manual["prepare"]("a.tif", about | {"size": size, "pixel_range": None})[0], ours)


@pytest.mark.parametrize(
    "command", [["train", "--model", "resnet10t"], ["eval", "--model", "teacher"], ["predict", "--model", "teacher"]]
)
def test_float_images_on_two_scales_stop_every_command(project, command):
    for n, brightest in enumerate([0.9, 0.8, 0.95, 1.01]):
        Path("deep", "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.linspace(0, brightest, 64, dtype="float32").reshape(8, 8)).save(
            f"deep/{'ab'[n % 2]}/{n}.tif"
        )
    assert "pixel_range=[0, 1.01]" in cli(*command, "--data", "deep", status=2).stderr
