"""Operations, decoding and probes."""

import io

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import cli, kinds, picture, views
from timm.data import auto_augment

import logitcache
from logitcache.config.recipe import OPERATIONS
from logitcache.data.media import decode
from logitcache.replay import operations

IMAGE = picture(np.random.default_rng(0), 0, 60, 80)
GEOMETRY = {"fillcolor": operations.FILL, "resample": Image.Resampling.BILINEAR}
TIMM = {
    "autocontrast": (auto_augment.auto_contrast, []),
    "equalize": (auto_augment.equalize, []),
    "invert": (auto_augment.invert, []),
    "rotate": (auto_augment.rotate, [-27, 12]),
    "posterize": (auto_augment.posterize, [1, 4]),
    "solarize": (auto_augment.solarize, [26, 200]),
    "solarize_add": (auto_augment.solarize_add, [99]),
    **{name: (getattr(auto_augment, name), [0.19, 1.81]) for name in ("color", "contrast", "brightness", "sharpness")},
    **{name: (getattr(auto_augment, name), [-0.27, 0.2]) for name in ("shear_x", "shear_y")},
    **{name: (getattr(auto_augment, f"{name}_rel"), [-0.4, 0.25]) for name in ("translate_x", "translate_y")},
}


def encoded(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def decoded(data, cap=10_000):
    header = decode.examine(data)
    shape = decode.decoded_shape(np.array([header.height]), np.array([header.width]), cap)
    return decode.decode(data, header, (int(shape[0][0]), int(shape[1][0])))


def gap(a, b):
    return np.abs(np.asarray(a, int) - np.asarray(b, int)).mean()


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_match_timms(name):
    source = (
        IMAGE
        if name != "sharpness"
        else Image.fromarray(np.asarray(IMAGE) // 2 + operations.noise(224, 224)[:60, :80] // 2)
    )
    reference, amounts = TIMM[name]
    for amount in amounts or [None]:
        view, expected = np.array(source), reference(source, *[amount] * bool(amounts), **GEOMETRY)
        operations.BY_NUMBER[OPERATIONS.index(name)](view, amount)
        if name == "sharpness":  # Pillow leaves the outermost pixels alone
            view[[0, -1]], view[:, [0, -1]] = np.asarray(source)[[0, -1]], np.asarray(source)[:, [0, -1]]
        assert gap(view, expected) < min(gap(source, expected) / 4, 5 if name == "equalize" else 1.5)


def test_shrinking_is_antialiased():
    stripes = np.tile(np.array([0, 255], np.uint8).repeat(3).reshape(1, 2, 3), (300, 150, 1))
    operations.resize(stripes, out := np.empty((37, 37, 3), np.uint8))
    assert np.abs(out.astype(int) - 128).max() <= 2


def test_views_show_the_same_at_every_size(template):
    large, small = (views(template / "cache", 1, img_size=size)[0].float() for size in (128, 64))
    shrunk = torch.nn.functional.avg_pool2d(large, 2)
    assert (shrunk - small).abs().mean() < 4 and (shrunk - small.roll(1, 0)).abs().mean() > 30


def test_a_view_is_its_image_and_its_partner_in_the_stated_ratio(project):
    for n, path in enumerate(sorted(project.glob("data/*/*"))):
        Image.new("RGB", (90, 90), (n * 6,) * 3).save(path, "PNG")
    cli(
        "save",
        "--teacher",
        "teacher",
        "--data",
        "data",
        "--cache",
        "new",
        "--epochs",
        "1",
        "--set",
        "aa=",
        "--set",
        "reprob=0",
        "--set",
        "augment=strong",
    )
    cache = logitcache.Cache("new")
    grey = torch.tensor([Image.open(project / "data" / key).getpixel((0, 0))[0] for key in cache.keys]).float()
    (batch,) = cache.loader(0, img_size=256)
    expected = torch.lerp(grey[batch.partners], grey[batch.samples], batch.mix_ratio)
    torch.testing.assert_close(batch.images.float().mean((1, 2, 3)), expected, atol=1.0, rtol=0)
    assert (batch.mix_ratio < 0.9).sum() > 15


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(IMAGE, kind, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert gap(decoded(data), upright) < 0.5 and gap(decode.open_rgb(data), upright) == 0
    assert gap(decoded(data, 30), upright.reduce(2)) < 3


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("JPEG", "CMYK"),
        ("JPEG", "L"),
        ("PNG", "P"),
        ("PNG", "RGBA"),
        ("PNG", "LA"),
        ("PNG", "1"),
        ("GIF", "P"),
        ("BMP", "RGB"),
        ("TIFF", "CMYK"),
        ("WEBP", "RGB"),
        ("HEIF", "RGB"),
    ],
)
def test_formats_and_modes(kind, mode):
    if kind == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()
    image = IMAGE.convert(mode)
    assert gap(decoded(encoded(image, kind)), image.convert("RGB")) < 3


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled_not_clipped(kind):
    grey = np.asarray(IMAGE.convert("L"))
    assert gap(decoded(encoded(Image.fromarray(grey.astype(np.uint16) * 257), kind))[..., 1], grey) == 0


def test_transparent_pixels_are_white_whatever_they_hide():
    assert decoded(encoded(Image.new("RGBA", (4, 4), (9, 99, 0, 0)), "PNG")).min() == 255


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF"])
def test_cut_and_damaged_files_never_raise_anything_else(kind):
    data, generator = encoded(IMAGE, kind), np.random.default_rng(0)
    for length in (0, 3, 40, len(data) // 2):
        with pytest.raises(decode.Undecodable):
            decode.examine(data[:length])
    for _ in range(100):
        damaged = bytearray(data)
        damaged[generator.integers(200)] ^= 1 << generator.integers(8)
        try:
            header = decode.examine(bytes(damaged))
        except decode.Undecodable:
            continue
        assert decode.decode(bytes(damaged), header, header[:2]).shape == (*header[:2], 3)


def test_the_pixel_limit_is_applied_before_decoding():
    data = bytearray(encoded(IMAGE, "BMP"))
    data[18:26] = (20_000).to_bytes(4, "little") * 2
    with pytest.raises(decode.Undecodable, match="limit"):
        decode.examine(bytes(data))


def test_large_photos_decode_at_reduced_scale():
    large = IMAGE.resize((2801, 2103))
    for kind, cap, shape in [("JPEG", 256, (263, 351)), ("JPEG", 100, (132, 176)), ("BMP", 600, (1052, 1401))]:
        pixels = decoded(encoded(large, kind), cap)
        assert pixels.shape[:2] == shape and gap(pixels, IMAGE.resize(shape[::-1])) < 2


def test_probes_tell_rounding_from_drift(project, monkeypatch):
    def replace_brightness(function):
        monkeypatch.setattr(operations, "BY_NUMBER", [function if f is original else f for f in by_number])

    def floored(view, factor):
        view[:] = (view * factor).clip(0, 255)

    original, by_number = operations.brightness, operations.BY_NUMBER
    assert cli("check").json["pixels"] == "identical"
    replace_brightness(floored)
    assert cli("check").json["pixels"] == "rounding"
    replace_brightness(lambda view, factor: original(view, factor * 1.1))
    message = kinds("--no-teacher")["drifted_pixels"]
    assert "brightness" in message and "opencv" in message and "rotate" not in message
    assert "brightness" in cli("distill", "--student", "resnet10t", status=3).stderr
    cli("save", "--epochs", "6", status=3)
    with pytest.raises(logitcache.CacheError, match="brightness"):
        logitcache.Cache().loader(0)


def test_probes_notice_other_draws(project, monkeypatch):
    monkeypatch.setattr("logitcache.replay.choices.CROP_TRIES", 9)
    assert "random draws" in kinds("--no-teacher")["drifted_pixels"]


def test_the_teacher_catches_drift_that_the_probes_miss(project, monkeypatch):
    monkeypatch.setattr("cv2.flip", lambda view, code, out, flip=cv2.flip: flip(view, 1 - code, out))
    assert set(kinds()) == {"different_targets"}
