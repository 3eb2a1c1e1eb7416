"""The validation images of `distill`, with labels or without."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from logitcache import console
from logitcache.cache.local import Local
from logitcache.cache.manifest import Manifest
from logitcache.config.commands import DistillConfig
from logitcache.data import holdout, shares
from logitcache.data.holdout import HeldOut
from logitcache.data.index import index
from logitcache.data.locate import Located
from logitcache.data.samples import Samples
from logitcache.errors import ConfigError, LogitcacheError
from logitcache.models import output_kinds
from logitcache.models.model import Model
from logitcache.models.output_kinds import ClassScores
from logitcache.models.teachers.cache_teachers import teachers_of
from logitcache.replay import open_cache
from logitcache.replay.pairing import Views
from logitcache.replay.train_data import TrainData
from logitcache.runtime.devices import Compute
from logitcache.runtime.ranks import World
from logitcache.scoring import agreement
from logitcache.scoring.agreement import Agreement, StoredViews
from logitcache.scoring.inputs import Pictures
from logitcache.scoring.top1 import image_hashes
from logitcache.stages.distill.plain_targets import PlainTargets
from logitcache.targets.store import TargetStore
from logitcache.training.validation_images import is_by_default

MAX_STORED_VIEWS = 10_000


def share_asked_for(config: DistillConfig, manifest: Manifest, resumed: dict[str, Any] | None) -> float:
    """By the user or by the cache. It is 0 for a run that has chosen its own."""
    if resumed and is_by_default(config, None, resumed):
        return 0.0
    is_given = "val_fraction" in config.model_fields_set or config.val is not None
    return config.val_fraction if is_given else manifest.val_fraction


def held_out(
    config: DistillConfig,
    store: TargetStore,
    located: Located,
    fraction: float,
    lost: np.ndarray,
    resumed: dict[str, Any] | None,
) -> tuple[HeldOut | None, np.ndarray]:
    """The validation images, and a mask of the cache's samples that are among them."""
    if config.val is not None or not fraction:
        return open_cache.validation(store, config.val, config), np.zeros_like(lost)
    outside = index(located.unknown, config, strict=config.strict, refuse_dark=False).samples
    both, count = Samples.join([outside, located.samples]), len(outside)
    pool = both.rows["label"] >= 0
    if not (has_labels := pool.any()):
        pool = np.arange(len(both)) >= count
    held = shares.held_out(both, located.roots, fraction, pool & np.append(np.ones(count, bool), ~lost), resumed)
    inside = held[count:] & ~lost
    if not has_labels:
        console.say(f"Holding out {inside.sum():,} unlabelled image(s), with every view that shows one.")
    elif inside.any():
        console.warn(
            f"{inside.sum():,} validation image(s) are in the cache, so every view that shows one is left out. "
            "`save --val-fraction` holds them out from the start."
        )
    samples = both.take(np.append(held[:count], inside))
    holdout.require_both(len(samples), int((~lost & ~inside).sum()), fraction)
    return (samples, located.roots), inside


@dataclass(frozen=True)
class ByAgreement:
    """Gets the teacher's answers for unlabelled validation images. The teacher runs on them once for the whole run."""

    config: DistillConfig
    store: TargetStore
    data: TrainData
    plain: PlainTargets | None
    lost: np.ndarray
    withheld: np.ndarray
    resumed: dict[str, Any] | None
    compute: Compute
    world: World

    @property
    def kind(self) -> ClassScores:
        return output_kinds.of_labels(self.store.manifest.multi_label)

    def __call__(self, images: HeldOut, student: Model) -> Agreement:
        samples, roots = images
        resumed = self.resumed or {}

        def on_whole_images(answers: torch.Tensor) -> Agreement:
            return Agreement(samples, Pictures(samples, roots, student), answers, self.kind)

        if "teacher_answers" in resumed and resumed["validation_images"].equal(image_hashes(samples)):
            return on_whole_images(resumed["teacher_answers"])
        hashes = self.data.loader.samples.rows["hash"]
        if self.plain and np.isin(samples.rows["hash"], hashes[~self.lost]).all():
            position_of = dict(zip(hashes.tolist(), range(len(hashes))))
            said = self.plain.of_samples(torch.tensor([position_of[own] for own in samples.rows["hash"].tolist()]))
            assert said.logits is not None
            return on_whole_images(self.kind.answers(said.logits).cpu())
        has_stored_views = self.withheld.any() and not self.config.live
        if has_stored_views and resumed and "teacher_answers" not in resumed:
            return self._on_stored_views(samples, student)
        folder, manifest = self.store.folder, self.store.manifest
        try:
            teachers = teachers_of(manifest, self.config, folder, Local.read(folder))
        except LogitcacheError as error:
            if self.config.teacher or not has_stored_views:
                raise type(error)(
                    f"The validation images have no labels, so the teacher must see them once. {error}"
                ) from error
            console.say(f"Agreement is measured on stored, augmented views, since the teacher is not at hand. {error}")
            return self._on_stored_views(samples, student)
        console.say(
            f"The {len(samples):,} validation images have no labels. The best epoch agrees most with the teacher."
        )
        teacher = teachers.ensemble(manifest, self.config, self.compute)
        return on_whole_images(agreement.ask_teacher(teacher, samples, roots, self.world))

    def _on_stored_views(self, samples: Samples, student: Model) -> Agreement:
        """Those in which a held-out image shows more than its partner."""
        loader, parts = self.data.loader, []
        positions = np.flatnonzero(self.withheld)[:MAX_STORED_VIEWS]
        for epoch in self.data.epochs[: max(1, min(4, MAX_STORED_VIEWS // len(positions)))]:
            views = loader.pairing.views_of(epoch, positions)
            parts.append(
                views[
                    (loader.mixed(views).mixes.ratio >= 0.5) & ~loader.showing(views, self.lost) & loader.stored(views)
                ]
            )
        inputs = StoredViews(loader, Views.join(parts), loader.spec(student.size, student.clip))
        if not len(inputs.views):
            raise ConfigError("No stored view shows mostly a held-out image. Raise --val-fraction, or give --teacher.")
        return Agreement(samples, inputs, inputs.answers(), self.kind)
