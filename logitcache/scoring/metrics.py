"""How good a model is on some images: by their labels, or by how often it agrees with the teacher."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from logitcache import console
from logitcache.cache.local import Local
from logitcache.config.shipping import CompareConfig, ScoringConfig
from logitcache.data.class_names import canonical
from logitcache.errors import ConfigError, LogitcacheError, some
from logitcache.models import output_kinds, sigmoids
from logitcache.models.model import Model
from logitcache.models.output_kinds import ClassScores
from logitcache.models.teachers import cache_teachers, ensemble
from logitcache.replay import open_cache
from logitcache.runtime.devices import Compute
from logitcache.runtime.ranks import World
from logitcache.scoring import agreement, forward, order_check, scorers
from logitcache.scoring.agreement import Agreement, Inputs, StoredViews, percent
from logitcache.scoring.image_finder import ImageFinder, Images
from logitcache.scoring.inputs import Pictures
from logitcache.scoring.tagged import TagScores


@dataclass(frozen=True)
class Accuracy:
    top1: float
    map: float | None  # of a multi-label model
    images: int  # that were scored
    false_accepts: float | None

    @property
    def percent(self) -> float:
        return self.top1 if self.map is None else self.map


def accuracy(model: Model, images: Images, config: ScoringConfig, compute: Compute, batch: int | None) -> Accuracy:
    """Scores as `eval` does. For a headless model, the images vote on each other."""
    samples, roots = images.samples, tuple(images.roots)
    model = replace(model)  # examining it may change its outputs, which its file must keep
    outputs, _ = ensemble.examine(model)
    if model.headless:
        validation = scorers.by_neighbours(model, (samples, roots), (samples, roots))
    else:
        labels = order_check.label_index(model, outputs, samples, images.listings, config.class_map, compute.device)
        model = model.read_as(sigmoids.decide(config.task, [model], samples.is_tagged))
        validation = scorers.by_head(replace(model, classes=outputs.named()), (samples, roots), labels)
    size = batch or ensemble.scoring_batch(model, compute.device)
    scores = validation.score(forward.frozen(model, compute), compute.device, World(), size)
    false_accepts = validation.outcomes(World()).false_accepts(model.notes.get("other"))
    mean_precision = scores.map if isinstance(scores, TagScores) else None
    return Accuracy(scores.top1, mean_precision, len(validation.samples), false_accepts)


@dataclass(frozen=True)
class TeacherAnswers:
    images: Images
    classes: list[str]
    answers: Tensor  # for each input
    kind: ClassScores
    inputs_of: Callable[[Model], Inputs]

    def agreement(self, model: Model, compute: Compute, batch: int | None) -> dict[str, float | None]:
        """It, and the false accepts among what the teacher rejects, in percent. Classes are matched by name."""
        names = ensemble.examine(model)[0].named()
        answers = self.kind.renumbered(self.answers, places_in(model.name, names, self.classes), len(names))
        measure = Agreement(self.images.samples, self.inputs_of(model), answers, self.kind)
        size = batch or ensemble.scoring_batch(model, compute.device)
        same = measure.hits(forward.frozen(model, compute), compute.device, World(), size)
        foreign = same[answers == names.index(other)] if (other := model.notes.get("other")) else same[:0]
        return {"agreement": percent(same), "false_accepts": 100 - percent(foreign) if len(foreign) else None}


def places_in(model: str, names: Sequence[str], classes: list[str]) -> Tensor:
    """The place of each of a teacher's `classes` among a model's `names`, or -1."""
    own = {canonical(name): n for n, name in enumerate(names)}
    places = torch.tensor([own.get(canonical(name), -1) for name in classes])
    if (places < 0).all():
        raise ConfigError(
            f"{model} has none of the teacher's classes ({some(classes, 3)}), so they cannot agree. "
            "Give labelled --data, or the --cache that it was distilled from."
        )
    return places


def ask_teacher(images: Images, finder: ImageFinder, config: CompareConfig, compute: Compute) -> TeacherAnswers:
    """Runs the cache's teacher, or with no cache `--teacher`, once for all models."""
    store = finder.store
    if store is None and not config.teacher:
        raise ConfigError(
            f"The {images.description} have no labels, so models are ranked by agreement with the teacher. "
            "Give the --cache that remembers it, or --teacher."
        )
    if store is None:
        found = cache_teachers.load_teachers(config, Path(), Local(), [None], topk=1)
        classes = found.outputs[0].named()
        if any(outputs.named() != classes for outputs in found.outputs):
            raise ConfigError("These teachers have different classes. Give the --cache that matches them up.")
        kind = sigmoids.decide(config.task, found.models, tagged=False)
        unprojected: list[list[int] | None] = [None] * len(found.models)
        teacher = ensemble.Ensemble(found.models, unprojected, len(classes), False, config, compute, kind)
    else:
        classes = store.manifest.classes if store.manifest.topk else []
        try:
            found = cache_teachers.teachers_of(store.manifest, config, store.folder, Local.read(store.folder))
        except LogitcacheError as error:
            if config.teacher or not classes or not (stored := _stored_answers(images, finder)):
                raise
            console.say(f"Agreement is measured on stored, augmented views, since the teacher is not at hand. {error}")
            return stored
        teacher = found.ensemble(store.manifest, config, compute)
    if not classes:
        raise ConfigError(f"The teacher {teacher.name} has no classes to agree on. Give labelled --data.")
    answers = agreement.ask_teacher(teacher, images.samples, images.roots, World())
    return TeacherAnswers(
        images, classes, answers, teacher.kind, lambda model: Pictures(images.samples, images.roots, model)
    )


def _stored_answers(images: Images, finder: ImageFinder) -> TeacherAnswers | None:
    """Takes a view of each of the images that the cache holds, if it shows more of that image than of its partner."""
    assert finder.store
    loader = open_cache.view_loader(finder.store, finder.located)
    positions = np.flatnonzero(np.isin(loader.samples.rows["hash"], images.samples.rows["hash"]))
    epochs = finder.store.complete_epochs()
    if not len(positions) or not epochs:
        return None
    views = loader.pairing.views_of(epochs[0], positions)
    views = views[
        (loader.mixed(views).mixes.ratio >= 0.5) & ~loader.showing(views, ~finder.present()) & loader.stored(views)
    ]
    if not len(views):
        return None

    def inputs_of(model: Model) -> StoredViews:
        return StoredViews(loader, views, loader.spec(model.size, model.clip))

    answers = StoredViews(loader, views, loader.spec()).answers()
    shown = replace(images, description=f"stored views of {images.description}")
    manifest = finder.store.manifest
    return TeacherAnswers(shown, manifest.classes, answers, output_kinds.of_labels(manifest.multi_label), inputs_of)
