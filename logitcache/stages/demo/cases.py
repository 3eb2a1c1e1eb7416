"""What the demo runs on: the built-in images or the user's own, each with a budget that suits two cores."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from logitcache import console
from logitcache.config.commands import DemoConfig
from logitcache.config.recipe import SMALL_IMAGE_SIDE
from logitcache.data import discovery, shares
from logitcache.data.class_names import natural_order
from logitcache.data.index import index
from logitcache.data.media import images
from logitcache.errors import ConfigError
from logitcache.models import loading
from logitcache.models.model import Teacher
from logitcache.replay.subset import subset
from logitcache.stages.demo import fashion

FASHION_EPOCHS = (40, 5, 20)  # of the head, the cache and the student
OWN_IMAGES, OWN_TEST_SHARE = 1200, 0.25
OWN_VIEWS = (2500, 7000, 21_000)


@dataclass(frozen=True)
class Case:
    name: str
    labelled: Any
    label_count: int
    test: Any
    backbone: str
    model: Any  # what `train` makes the teacher from
    head_settings: dict[str, Any]
    student_settings: dict[str, Any]
    recipe: dict[str, Any]
    head_epochs: int
    stored_epochs: int
    student_epochs: int
    unlabelled: Any = ()
    unlabelled_count: int = 0
    teacher: Teacher | None = None  # if `model` is a module, which training changes in place


def built_in(config: DemoConfig) -> Case:
    console.say("The images are a part of Fashion-MNIST, by Zalando Research (MIT licence).")
    folder, backbone = config.output / "fashion-mnist", config.backbone or "resnet18.a1_in1k"
    fashion.unpack(folder)
    # ImageNet's late stages know little about small grey clothes. The early ones, with their layout kept, know more.
    pretrained = loading.load(backbone)
    if not hasattr(pretrained.module, "layer4"):
        raise ConfigError(f"The built-in demo needs a ResNet as its backbone, unlike {backbone}.")
    stages = [
        layer
        for name, layer in pretrained.module.named_children()
        if name not in ("layer3", "layer4", "global_pool", "fc")
    ]
    features = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(4), nn.Flatten()).eval()
    width = features(torch.zeros(1, 3, 64, 64)).shape[1]
    head = nn.Linear(width, len(fashion.CLASSES))
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    module = nn.Sequential(features, nn.LayerNorm(width, elementwise_affine=False), head)
    teacher = Teacher(module, 64, pretrained.mean, pretrained.std, natural_order(fashion.CLASSES))
    return Case(
        "fashion",
        folder / "labelled",
        fashion.PARTS["labelled"],
        folder / "test",
        f"the first half of {backbone}",
        teacher,
        {"img_size": 64, "batch_size": 25, "lr": 1e-3},
        {"img_size": 28, "model_kwargs": {"channels": [32, 48, 64, 96], "stem_width": 16, "output_stride": 16}},
        {"crop_pad": 0.07, "mix_prob": 0.5},
        *FASHION_EPOCHS,
        unlabelled=folder / "unlabelled",
        unlabelled_count=fashion.PARTS["unlabelled"],
        teacher=teacher,
    )


def own(config: DemoConfig) -> Case:
    listings = subset(discovery.listings_of(config.data, [], config), OWN_IMAGES)
    samples, roots = index(listings, config).samples, discovery.roots_of(listings)
    if samples.is_tagged or config.lists_tags:
        raise ConfigError(
            "The demo needs one class for each image. docs/tags.md has the commands for multi-label data."
        )
    items: tuple[list[Any], list[Any]] = [], []
    for key, row, held in zip(samples.keys, samples.rows, shares.held_out(samples, roots, OWN_TEST_SHARE)):
        if row["label"] >= 0:
            image: Any
            file = os.path.join(roots[row["origin"]].name, key)
            image = file if os.path.isfile(file) else discovery.read_sample(roots, key, row)
            if config.pixel_range:  # the stages are given pixels, and need not know the range
                image = images.whole(roots, key, row)
            items[int(held)].append((image, samples.classes[row["label"]]))
    train, test = items
    if len({label for _, label in train}) < 2 or not {label for _, label in train} & {label for _, label in test}:
        raise ConfigError(f"The demo needs two classes or more, with several images each; {config.data} has fewer.")
    backbone, small = config.backbone or "resnet50.a1_in1k", samples.facts().side <= SMALL_IMAGE_SIDE
    epochs = np.clip(np.round(np.array(OWN_VIEWS) / len(train)), 1, (30, 100, 300)).astype(int).tolist()
    return Case(
        samples.digest()[:8],
        train,
        len(train),
        test,
        backbone,
        backbone,
        {"img_size": 128, "batch_size": min(32, len(train)), "lr": 1e-2},
        {"img_size": 64 if small else 96, "model_kwargs": {"channels": [32, 64, 128, 256], "stem_width": 16}},
        {"mix_prob": 1.0} if small else {"mix_prob": 1.0, "scale": (0.35, 1.0), "aa": None, "reprob": 0},
        *epochs,
    )
