"""Tiny random text-image models and backbones, written by transformers itself."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image

transformers = pytest.importorskip("transformers")

WORDS = "a photo of blue green red yellow sky grass rose sea dark picture thing dress jacket shirt blouse ."
TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {**TOWER, "image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}
LENGTH = 16  # tokens


def _tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    vocabulary = {word: n for n, word in enumerate(["<pad>", "<unk>", *WORDS.split(), "<end>"])}
    words = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", len(vocabulary) - 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", unk_token="<unk>", eos_token="<end>"
    )


def make_text_image(folder, family="siglip", seed=0):
    torch.manual_seed(seed)
    tokenizer = _tokenizer()
    text = {**TOWER, "vocab_size": len(tokenizer), "max_position_embeddings": LENGTH}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": len(tokenizer) - 1}
    if family == "siglip":
        model = transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=VISION))
        model.logit_bias.data.fill_(-5)
        processor = transformers.SiglipImageProcessor(size=SQUARE)
    else:
        config = transformers.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=12)
        model = transformers.CLIPModel(config)
        model.vision_model.embeddings.patch_embedding.weight.data *= 10  # so that the image matters to the class token
        processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)
    model.logit_scale.data.fill_(3)
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)


def make_backbone(folder, classifier=False):
    torch.manual_seed(0)
    config = transformers.Dinov2Config(**VISION, initializer_range=0.2, num_labels=5)
    maker = transformers.Dinov2ForImageClassification if classifier else transformers.Dinov2Model
    maker(config).save_pretrained(folder)
    transformers.BitImageProcessor(size={"shortest_edge": 36}, crop_size=SQUARE).save_pretrained(folder)


@torch.no_grad()
def zero_shot_probabilities(folder, paths, sentences):
    """From transformers' own forward pass. `sentences` has a list for each class."""
    model = transformers.AutoModel.from_pretrained(folder).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    pixels = processor([Image.open(path).convert("RGB") for path in paths], return_tensors="pt").pixel_values
    siglip = json.loads(Path(folder, "config.json").read_text())["model_type"] == "siglip"
    logits = []
    for own in sentences:
        tokens = tokenizer(own, padding="max_length", max_length=LENGTH, return_tensors="pt")
        mask = None if siglip else tokens.attention_mask
        said = model(input_ids=tokens.input_ids, attention_mask=mask, pixel_values=pixels)
        mean = said.text_embeds.mean(0)
        logits.append(said.image_embeds @ mean / mean.norm() * model.logit_scale.exp())
    return torch.stack(logits, 1).softmax(1)
