"""The backbones that a probe can sit on: what its regression sees, and how the result becomes a model folder."""

import os
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from logitcache.config.prompts import Prompts
from logitcache.config.training import StudentConfig
from logitcache.errors import ConfigError
from logitcache.models import hooks, loading
from logitcache.models.formats import card, hugging_face, probe_folder
from logitcache.models.formats import timm_folder as timm_folder
from logitcache.models.heads import CosineHead, HeadedBackbone
from logitcache.models.model import Model
from logitcache.models.notes import ModelNotes
from logitcache.models.output_kinds import SOFTMAX
from logitcache.models.teachers import zero_shot
from logitcache.models.teachers.text_tower import TextTower
from logitcache.outputs import RunFiles


class Backbone(ABC):
    model: Model  # headless
    classes: list[str]

    @abstractmethod
    def features_and_prior(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """What the linear layer sees, and the logits that it gives before any label is used."""

    @abstractmethod
    def with_head(self, weight: Tensor, bias: Tensor, temperature: float) -> Model:
        """The classifier whose logits are (prior + features @ weight.T + bias) / temperature."""

    @abstractmethod
    def write(self, model: Model, folder: Path, notes: ModelNotes) -> None: ...


class TimmBackbone(Backbone):
    """The head is timm's own last layer, so that plain timm loads the probe. Its features are not normalised."""

    def __init__(self, model: Model, classes: list[str], keep_head: bool) -> None:
        module: Any = model.module
        self._rows = torch.zeros(len(classes), hooks.feature_size(model) + 1)  # the biases come last
        if keep_head:
            layers = [module.get_submodule(name) for name in hooks.classifiers(module)]
            rows = torch.stack([torch.cat([each.weight.flatten(1), each.bias[:, None]], 1) for each in layers]).mean(0)
            self._rows[[classes.index(name) for name in model.classes or ()]] = rows.detach().cpu()
        module.reset_classifier(len(classes))
        self.classes = classes
        self._whole = replace(model, classes=classes, output=SOFTMAX)
        self._set_head(self._rows[:, :-1], self._rows[:, -1])
        self.model = hooks.features_alone(self._whole)

    def features_and_prior(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        return embeddings, embeddings @ self._rows[:, :-1].T + self._rows[:, -1]

    def with_head(self, weight: Tensor, bias: Tensor, temperature: float) -> Model:
        self._set_head((self._rows[:, :-1] + weight) / temperature, (self._rows[:, -1] + bias) / temperature)
        return self._whole

    @torch.no_grad()
    def _set_head(self, weight: Tensor, bias: Tensor) -> None:
        for name in hooks.classifiers(self._whole.module):
            layer: Any = self._whole.module.get_submodule(name)
            if getattr(layer, "bias", None) is None or layer.weight.numel() != weight.numel():
                raise ConfigError(f"{self._whole.name} does not end in a plain linear layer, so it takes no probe.")
            layer.weight.copy_(weight.view_as(layer.weight))
            layer.bias.copy_(bias)

    def write(self, model: Model, folder: Path, notes: ModelNotes) -> None:
        timm_folder.write(model, model.module.state_dict(), folder, notes, RunFiles(folder.parent))


class TransformersBackbone(Backbone):
    def __init__(self, model: Model, classes: list[str], named: Model) -> None:
        self.classes = classes
        self.model = hooks.features_alone(model)
        if isinstance(module := named.module, HeadedBackbone):
            self._head = module.head
        else:
            self._head = CosineHead(torch.zeros(len(classes), self.model.output_count()), torch.zeros(len(classes)))

    @torch.no_grad()
    def features_and_prior(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        return self._head.unit(embeddings), self._head(embeddings)

    def with_head(self, weight: Tensor, bias: Tensor, temperature: float) -> Model:
        prior, by_row = self._head.linear, self._head.by_row
        head = self._head.with_rows(
            (prior.weight + by_row(weight)) / temperature, (prior.bias + by_row(bias)) / temperature
        )
        module = HeadedBackbone(self.model.module, head).eval()
        return replace(self.model, module=module, classes=self.classes, output=SOFTMAX)

    def write(self, model: Model, folder: Path, notes: ModelNotes) -> None:
        probe_folder.write(model, folder)
        card.write_with_notes(model, notes, folder, RunFiles(folder.parent))


def load(spec: Any, config: StudentConfig) -> Model:
    path = loading.split_path(os.fspath(spec))[1] if isinstance(spec, str | os.PathLike) else None
    if path and (path / probe_folder.HEAD).is_file():  # an earlier probe lends its backbone
        spec, config = probe_folder.backbone_of(path)[0], config.model_copy(update={"img_size": _size(path, config)})
    model = loading.resized(loading.load(spec, config.model_kwargs), config.img_size)
    if config.model_kwargs and isinstance(model.module, hugging_face.Network):
        raise ConfigError(f"model_kwargs are for timm's constructor, and {model.name} is a transformers model.")
    return replace(model, whole_image=None, notes=ModelNotes(learnt=model.notes.get("learnt", {})))


def can_keep_head(model: Model) -> bool:
    return bool(model.architecture and model.classes)


def backbone_of(
    model: Model,
    classes: list[str],
    prompts: Prompts | None,
    device: torch.device,
    keep_head: bool = False,
    text: TextTower | None = None,
) -> Backbone:
    """It may change the model, which comes from `load`."""
    if not prompts and not keep_head:  # the whole photo is squashed in: a crop loses what few labels cannot make up for
        model = replace(model, crop_pct=1.0, crop_mode="squash")
    if isinstance(model.module, hugging_face.Network):
        return TransformersBackbone(model, classes, zero_shot.classifier(model, prompts, device, text=text))
    if prompts:
        raise zero_shot.takes_no_names(model.name)
    if not model.architecture:
        raise ConfigError(f"A probe needs a timm or transformers backbone, which it can save. {model.name} is neither.")
    return TimmBackbone(model, classes, keep_head)


def _size(probe: Path, config: StudentConfig) -> tuple[int, int]:
    return config.img_size or loading.load(probe).size
