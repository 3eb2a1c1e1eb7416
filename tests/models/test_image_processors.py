"""A transformers model gets what its own image processor would give it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import picture

import logitcache
from logitcache.models import loading

transformers = pytest.importorskip("transformers")

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VISION = {**TINY, "image_size": 32, "patch_size": 16}
SQUARE = {"height": 32, "width": 32}
SHORT = {"shortest_edge": 32}


def save_vit(processor, **settings):
    torch.manual_seed(0)
    config = transformers.ViTConfig(**{**VISION, "num_labels": 3, "initializer_range": 0.3, **settings})
    network = transformers.ViTForImageClassification(config).eval()
    network.save_pretrained("teacher")
    processor.save_pretrained("teacher")
    return network


@pytest.mark.parametrize(
    ("kind", "settings", "crop_mode", "resized"),
    [
        ("ViT", {"size": SQUARE, "image_mean": 0.4, "image_std": 0.3}, "squash", 32),
        ("ViT", {"size": SQUARE, "do_rescale": False, "do_normalize": False}, "squash", 32),
        ("EfficientNet", {"size": SQUARE, "rescale_offset": True, "rescale_factor": 1 / 127.5}, "squash", 32),
        ("MobileViT", {"size": {"shortest_edge": 40}, "crop_size": SQUARE}, "center", 40),
        ("Levit", {"size": SHORT, "crop_size": SQUARE}, "center", 36),
        ("PoolFormer", {"size": SHORT, "crop_size": SQUARE}, "center", 35),
        ("ConvNext", {"size": SHORT}, "center", 36),
        ("DeiT", {"size": {"height": 37, "width": 37}, "crop_size": SQUARE}, "squash", 37),
    ],
)
def test_a_whole_image_gives_the_logits_of_the_processor_and_the_model(empty, kind, settings, crop_mode, resized):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    network = save_vit(processor)
    image = picture(np.random.default_rng(0), 0, 75, 101)
    model = loading.load("teacher")
    got = model.try_on(torch.tensor(model.image_transform()(image))[None])
    with torch.no_grad():
        expected = network(processor(image, return_tensors="pt").pixel_values.float()).logits
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=0)
    assert (model.size, model.crop_mode, int(32 / model.crop_pct)) == ((32, 32), crop_mode, resized)


def test_a_stated_mean_that_holds_is_kept_to_the_last_digit(empty):
    mean, std = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    save_vit(transformers.ViTImageProcessor(size=SQUARE, image_mean=mean, image_std=std))
    model = loading.load("teacher")
    assert (model.mean, model.std) == (mean, std)


def test_a_one_channel_model(empty):
    save_vit(transformers.ViTImageProcessor(size=SQUARE, image_mean=[0.3], image_std=[0.2]), num_channels=1)
    model = loading.load("teacher")
    assert (model.mean, model.std, model.output_count()) == ((0.3,), (0.2,), 3)


def test_an_image_tower_with_no_architectures_and_only_a_processor_config(empty):
    text = {**TINY, "vocab_size": 8, "bos_token_id": 1, "eos_token_id": 2}
    network = transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=VISION)).eval()
    network.save_pretrained("teacher")
    config = json.loads(Path("teacher/config.json").read_text())
    del config["architectures"]
    Path("teacher/config.json").write_text(json.dumps(config))
    with pytest.raises(logitcache.ConfigError, match="no image processor"):
        loading.load("teacher")
    processor = transformers.SiglipImageProcessor(size=SQUARE)
    Path("teacher/processor_config.json").write_text(json.dumps({"image_processor": processor.to_dict()}))
    model = loading.load("teacher")
    with torch.no_grad():
        expected = network.vision_model(processor(model.example(), return_tensors="pt").pixel_values).pooler_output
    assert model.headless
    torch.testing.assert_close(model.try_on(model.example()), expected, atol=1e-4, rtol=0)
