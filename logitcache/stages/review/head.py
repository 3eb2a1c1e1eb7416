"""The classes as they stand, and the probe's head for them on the stored embeddings."""

import copy
import functools
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from logitcache.config.prompts import Prompts, prompts_of, refuse_negations
from logitcache.config.teacher import PromptConfig
from logitcache.config.training import StudentConfig
from logitcache.data.class_names import canonical, natural_order
from logitcache.errors import CacheError
from logitcache.models import hooks
from logitcache.models.classes import catch_all
from logitcache.models.teachers import probe_backbones, zero_shot
from logitcache.models.teachers.text_tower import TextTower
from logitcache.stages.build.project import OTHER
from logitcache.stages.review.subject import Subject
from logitcache.training import logistic

CPU = torch.device("cpu")
Described = Mapping[str, list[str]]  # descriptions by class


@dataclass(frozen=True)
class Classes:
    names: list[str]
    other: str | None
    prompts: Prompts | None

    def place_of(self, label: str) -> int:
        return self._places[canonical(label)]

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {canonical(name): n for n, name in enumerate(self.names)}


@dataclass(frozen=True)
class Inputs:
    """What the probe's regression sees, for all the photos."""

    classes: Classes
    features: Tensor
    prior: Tensor

    def problem(self, labels: Mapping[int, str]) -> logistic.Problem:
        places = torch.tensor([self.classes.place_of(label) for label in labels.values()], dtype=torch.int64)
        return logistic.Problem(self.features[list(labels)], places, torch.ones(len(labels)), self.prior[list(labels)])

    def probabilities(self, labels: Mapping[int, str], penalty: float, temperature: float) -> Tensor:
        """They are all 0 while there is nothing to go by."""
        problem, logits = self.problem(labels), self.prior
        if labels:
            weight, bias = logistic.refit(problem, penalty)
            logits = torch.addmm(logits + bias, self.features, weight.T)
        is_known = self.prior[0].ne(0).index_fill(0, problem.labels, True)
        return (logits / temperature).masked_fill(~is_known, -torch.inf).softmax(1).nan_to_num(0)


class Head:
    def __init__(self, subject: Subject) -> None:
        self._subject, manifest = subject, subject.store.manifest
        self._model = model = probe_backbones.load(subject.teacher, StudentConfig(img_size=manifest.size))
        if hooks.feature_size(model) != manifest.embedding_size:
            raise CacheError(f"{subject.teacher} is no longer the teacher of {subject.cache}.", "different_teacher")
        self.reads_text = zero_shot.reads_text(model)
        self.keeps_head = probe_backbones.can_keep_head(model) and set(manifest.classes) == set(model.classes or ())
        self._text = TextTower(model, CPU) if self.reads_text else None
        self._last: Inputs | None = None
        self._lock = threading.Lock()

    def first_described(self) -> dict[str, list[str]]:
        prompts, manifest = self._subject.prompts, self._subject.store.manifest
        if prompts:
            return dict(zip(prompts.names, prompts.descriptions))
        return {name: [] for name in (self._model.classes if self.keeps_head else manifest.classes) or ()}

    def classes(self, described: Described, labels: Iterable[str]) -> Classes:
        """A label that names no class adds one. A text-image model uses the names once any class is described."""
        known = set(map(canonical, described))
        new = [name for name in natural_order(labels) if canonical(name) not in known]
        other = self._subject.other or (OTHER if OTHER in [*new, *described] and not described.get(OTHER) else None)
        names = catch_all.appended([*described, *new], other)
        if not (self.reads_text and any(described.values()) and len(names) > 1):
            return Classes(names, other, None)
        templates = tuple(self._subject.prompts.templates) if self._subject.prompts else ()
        given = {name: described.get(name) or None for name in names}
        prompts = prompts_of(PromptConfig(class_names=given, other=other, templates=templates))
        assert prompts
        refuse_negations(prompts)
        return Classes(prompts.names, other, prompts)

    def inputs(self, classes: Classes) -> Inputs:
        """Takes seconds for descriptions that the text tower has not read yet."""
        with self._lock:
            if self._last is None or self._last.classes != classes:
                model, names = self._model, classes.names or [OTHER]
                if model.architecture:  # its head is about to be replaced
                    model = replace(model, module=copy.deepcopy(model.module))
                keeps_head = self.keeps_head and set(model.classes or ()) <= set(names)
                backbone = probe_backbones.backbone_of(model, names, classes.prompts, CPU, keeps_head, self._text)
                self._last = Inputs(classes, *backbone.features_and_prior(self._subject.embeddings))
            return self._last
