"""A model's answers beside those of a cache's teacher, image by image."""

import numpy as np
import torch
from torch import Tensor

from logitcache import console
from logitcache.cache.local import Local
from logitcache.config.commands import EvalConfig
from logitcache.config.teacher import TeacherConfig
from logitcache.data.holdout import HeldOut
from logitcache.data.samples import Samples
from logitcache.errors import ConfigError, counted, some
from logitcache.models import output_kinds
from logitcache.models.model import Model
from logitcache.models.teachers.cache_teachers import teachers_of
from logitcache.replay import open_cache
from logitcache.replay.view_loader import ViewLoader
from logitcache.runtime.devices import Compute
from logitcache.runtime.ranks import World
from logitcache.scoring import agreement, forward, metrics
from logitcache.scoring.agreement import StoredViews
from logitcache.scoring.inputs import Pictures
from logitcache.scoring.outcomes import Choices, Outcomes, Taggings
from logitcache.targets.store import TargetStore


def with_teacher(
    model: Model, images: HeldOut, store: TargetStore, config: EvalConfig, compute: Compute, world: World, batch: int
) -> Outcomes:
    """The model's classes must be named. The answers are read as `distill` and `compare` read them."""
    assert model.classes
    (samples, roots), manifest = images, store.manifest
    if not manifest.topk:
        raise ConfigError(f"{store.folder} holds no logits, so there are no classes to agree on. Give labelled --data.")
    places = metrics.places_in(model.name, model.classes, manifest.classes)
    _refuse_unrecorded_training(model, samples, store, config)
    if samples.classes:
        console.say(f"{model.name} has no class {some(samples.classes, 3)}, so it is scored against the teacher.")
    expected = _teachers_answers(images, store, config, compute, world)

    kind = output_kinds.of_labels(manifest.multi_label)
    classes, model = list(model.classes), model.read_as(kind)
    is_shared = torch.isin(torch.arange(len(classes)), places)
    network = forward.frozen(model, forward.fastest(model, samples, roots, compute))
    mine = []
    for _, logits in Pictures(samples, roots, model).share(network, world, batch, "validating", compute.device):
        logits = logits.cpu().masked_fill(~is_shared, -torch.inf) if config.restrict_classes else logits.cpu()
        chances = kind.probabilities(logits)
        mine.append((kind.answers(logits), chances if kind.multi_label else chances.amax(1)))
    parts = [part for own in world.gather(mine) for part in own]
    given, probabilities = (torch.cat(column).numpy() for column in zip(*parts))

    if kind.multi_label:
        tags = kind.renumbered(expected, places, len(classes)).numpy()
        return Taggings(samples, roots, classes, tags, given, probabilities, judged=np.ones(len(classes), bool))
    for lacking in np.flatnonzero(places < 0):
        places[lacking] = len(classes)
        classes.append(manifest.classes[lacking])
    return Choices(samples, roots, classes, places[expected].numpy(), given, probabilities)


def _refuse_unrecorded_training(model: Model, samples: Samples, store: TargetStore, config: EvalConfig) -> None:
    """A student that does not list the images that it has learnt from may have learnt from any in the cache."""
    if model.notes.get("learnt") or model.notes.get("command") != "distill":
        return
    count = np.isin(samples.rows["hash"], open_cache.stored_samples(store).rows["hash"]).sum()
    if count and not config.val_fraction and not config.score_learnt:
        raise ConfigError(
            f"A score may flatter: {count:,} of these images are in {store.folder}, and {model.name} does not record "
            "which it learnt from. Give other images, or the --val-fraction that its run held out. "
            "For the training score: --set score_learnt=true"
        )


def _teachers_answers(
    images: HeldOut, store: TargetStore, config: EvalConfig, compute: Compute, world: World
) -> Tensor:
    """The teacher is loaded only for the images whose answers the cache lacks."""
    (samples, roots), manifest = images, store.manifest
    is_stored, answers = _stored_answers(samples, store)
    if is_stored.any():
        console.say(f"{store.folder} holds the teacher's answers for {counted(int(is_stored.sum()), 'image')}.")
    if not is_stored.all():
        settings = TeacherConfig(teacher=config.teacher)
        teachers = teachers_of(manifest, settings, store.folder, Local.read(store.folder))
        teacher = teachers.ensemble(manifest, settings, compute)
        answers.append(agreement.ask_teacher(teacher, samples.take(~is_stored), roots, world))
    positions = np.concatenate([np.flatnonzero(is_stored), np.flatnonzero(~is_stored)])
    return torch.cat(answers)[positions.argsort()]


def _stored_answers(samples: Samples, store: TargetStore) -> tuple[np.ndarray, list[Tensor]]:
    """A mask of the samples that a plain cache has seen whole, and their answers if there are any."""
    manifest, epochs = store.manifest, store.complete_epochs()
    is_stored = np.zeros(len(samples), bool)
    if not manifest.recipe.is_plain or not epochs:
        return is_stored, []
    saved = open_cache.stored_samples(store)
    position_of = dict(zip(saved.rows["hash"].tolist(), range(len(saved))))
    positions = np.array([position_of.get(own, -1) for own in samples.rows["hash"].tolist()])
    if (positions < 0).all():
        return is_stored, []
    # It reads only records, so it needs no roots, and the cache's own images may be gone.
    loader = ViewLoader(
        saved, (), manifest.recipe, open_cache.pairing_of(store), manifest.size, {}, store, store.targets
    )
    views = loader.pairing.views_of(epochs[0], positions[positions >= 0])
    is_stored[positions >= 0] = has_record = loader.stored(views)
    return is_stored, [StoredViews(loader, views[has_record], loader.spec()).answers()] if has_record.any() else []
