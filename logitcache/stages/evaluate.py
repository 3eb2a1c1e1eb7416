"""`eval`: score a model on labelled images, or by its agreement with a teacher."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from logitcache import console, public
from logitcache.config.commands import EvalConfig
from logitcache.config.data import for_tags
from logitcache.config.prompts import prompts_of
from logitcache.data import discovery, shares
from logitcache.data.index import index
from logitcache.data.learnt import Learnt, unseen
from logitcache.data.listing import Found
from logitcache.errors import ConfigError
from logitcache.models import clips, hooks, loading, sigmoids
from logitcache.models.checkpoints.from_checkpoint import with_known_inputs
from logitcache.models.classes import catch_all
from logitcache.models.classes.matching import Outputs
from logitcache.models.model import Model
from logitcache.models.teachers import ensemble, zero_shot
from logitcache.models.teachers.borrowing import leaves_untouched
from logitcache.outputs import replacing, require_free, write
from logitcache.report.markup import Html
from logitcache.report.mistakes import page, wording
from logitcache.runtime import ranks
from logitcache.runtime.devices import Compute
from logitcache.runtime.process_settings import puts_back_settings
from logitcache.scoring import audible, class_shares, disagreements, forward, order_check, scorers
from logitcache.scoring.outcomes import Confusion, Outcomes
from logitcache.scoring.tagged import TagValidation
from logitcache.scoring.top1 import Validation
from logitcache.scoring.voters import other_images
from logitcache.targets.store import TargetStore
from logitcache.text import write_rows


@dataclass(frozen=True)
class EvalResult:
    """Accuracies are in percent. Without labels there is `agreement`, and the scores that need labels are None."""

    top1: float | None
    top5: float | None
    balanced: float | None
    """The mean of `recall`."""
    loss: float | None
    recall: dict[str, float] | None
    images: int
    neighbours: int | None
    """How many nearest neighbours voted. None if the model's own head was scored."""
    map: float | None = None
    """Mean average precision. This and the next three are for multi-label models and data."""
    f1: float | None = None
    """The mean over the classes, at `thresholds`."""
    average_precision: dict[str, float] | None = None
    thresholds: dict[str, float] | None = None
    """The model's own; 0.5 if it has none."""
    left_out: int = 0
    """How many images are not scored, because the model has learnt from them or from copies of them."""
    precision: dict[str, float] | None = None
    """For each class that the model has given to some image. Without labels, the teacher's class counts as right."""
    confusions: list[Confusion] = field(default_factory=list)
    """The commonest mistakes. Without labels, their `label` is the teacher's class. Tags have none."""
    agreement: float | None = None
    """With the teacher of `cache`, as `distill` and `compare` measure it."""
    false_accepts: float | None = None
    """Of the images that belong to a catch-all class, the share that got another. None if there are no such."""


def evaluate(config: EvalConfig) -> EvalResult:
    return evaluate_with(config)


@puts_back_settings
@leaves_untouched("model", "teacher")
def evaluate_with(config: EvalConfig, leading: Sequence[Html] = ()) -> EvalResult:
    """`leading` stands at the top of the page."""
    require_free(config, "predictions", "html")
    compute = Compute.for_scoring(config)
    with ranks.joined(compute.device) as world:
        model, config = clips.for_data(with_known_inputs(loading.load(config.model)), config)
        settings = for_tags(config, model.classes) if model.output.multi_label else config
        found = discovery.find(config.data, settings, validation=not config.val_fraction)
        discovery.require_images(found.listings, config.data)
        discovery.warn_of_unused(config, found.listings, [config.data, config.reference])
        model = zero_shot.classifier(model, prompts_of(config), compute.device)
        if zero_shot.reads_text(model) and not config.neighbours and config.reference is None:
            console.warn(f"{zero_shot.ask_for_names(model)} Without them, its features are scored by neighbours.")
        outputs, _ = ensemble.examine(model)
        model = catch_all.marked(model, outputs.named(), config.other)
        test = _Test(config, model, found, compute, world)
        by_neighbours = model.headless or config.neighbours or config.reference is not None
        result, outcomes, teachers = test.by_neighbours() if by_neighbours else test.by_head(outputs)
        result = replace(
            result,
            left_out=test.left_out,
            precision=outcomes.precision(),
            confusions=outcomes.confusions(),
            false_accepts=outcomes.false_accepts(model.notes.get("other")),
        )
        if world.leads:
            _write_files(config, model.name, outcomes, result, leading, teachers)
    return result


_Scored = tuple[EvalResult, Outcomes, list[str]]  # with the teachers, if their answers stood in for labels


class _Test:
    """The images that a model has not learnt from, and the ways to score it on them."""

    def __init__(self, config: EvalConfig, model: Model, found: Found, compute: Compute, world: ranks.World) -> None:
        self._config, self._model, self._compute, self._world = config, model, compute, world
        self._is_split = found.has_validation and not config.val_fraction
        self._listings = discovery.with_pixel_range(
            found.listings, config.pixel_range or model.notes.get("pixel_range")
        )
        self._all, self._roots = (
            index(self._listings, config, hears=model.hears).samples,
            discovery.roots_of(self._listings),
        )
        self._held = shares.held_out_from([model.notes], self._all, self._roots, config.val_fraction)
        given = self._all.take(self._held) if config.val_fraction else self._all
        if config.cache is not None and (given.rows["label"] < 0).any():  # a labelled part is seldom typical
            given = given.without_labels()
        learnt = None if config.score_learnt else Learnt.of_models([model.notes])
        self._samples = unseen(given, self._roots, learnt, model.name)
        audible.require(model, self._samples, self._roots, config)
        self.left_out = len(given) - len(self._samples)
        asked = config.batch_size and -(-config.batch_size // world.size)
        self._batch_size = asked or ensemble.scoring_batch(model, compute.device)

    def by_neighbours(self) -> _Scored:
        config, model = self._config, hooks.features_alone(self._model)
        voters = other_images(config, model, self._is_split)
        if voters and config.reference is not None and not voters[0].classes:
            raise ConfigError(f"The reference {discovery.name_of(config.reference)} has no labelled images.")
        voters = voters or (self._all.take(~self._held) if self._held.any() else self._samples, self._roots)
        tagged, images = voters[0].is_tagged or config.lists_tags, (self._samples, self._roots)
        return self._by_labels(model, scorers.by_neighbours(model, images, voters, config.neighbours, tagged))

    def by_head(self, outputs: Outputs) -> _Scored:
        config, samples, compute = self._config, self._samples, self._compute
        model = self._model.read_as(sigmoids.decide(config.task, [self._model], samples.is_tagged))
        class_shares.fit(model, samples, self._roots, config, compute)
        labels = order_check.label_index(model, outputs, samples, self._listings, config.class_map, compute.device)
        model = replace(model, classes=outputs.named())
        real = {n for n, name in enumerate(outputs.named()) if name != model.notes.get("other")}
        if config.cache is not None and real.isdisjoint(samples.class_places(labels).tolist()):
            return self._by_agreement(model, TargetStore(config.cache))
        if not samples.classes:
            raise ConfigError(
                f"The images of {discovery.name_of(config.data)} have no labels. Name the folders after the "
                "model's classes, or give the --cache whose teacher it should agree with."
            )
        return self._by_labels(model, scorers.by_head(model, (samples, self._roots), labels, config.restrict_classes))

    def _by_labels(self, model: Model, validation: Validation) -> _Scored:
        if self._config.cache is not None:
            console.say("The cache is not used, since the images have labels to score by.")
        if isinstance(validation, TagValidation) and validation.stated_thresholds is None:
            console.say(f"{model.name} has no thresholds, so a tag counts from 50%, as in `predict`.")
            validation.stated_thresholds = torch.full((len(validation.classes),), 0.5, dtype=torch.float64)
        network = forward.frozen(model, forward.fastest(model, validation.samples, self._roots, self._compute))
        scores = validation.score(network, self._compute.device, self._world, self._batch_size)
        result = EvalResult(**asdict(scores), images=len(validation.samples), neighbours=validation.neighbours)
        return result, validation.outcomes(self._world), []

    def _by_agreement(self, model: Model, store: TargetStore) -> _Scored:
        outcomes = disagreements.with_teacher(
            model, (self._samples, self._roots), store, self._config, self._compute, self._world, self._batch_size
        )
        same, total = outcomes.agreeing()
        unknown: dict[str, Any] = dict.fromkeys(("top1", "top5", "balanced", "loss", "recall", "neighbours"))
        result = EvalResult(**unknown, images=len(outcomes.samples), agreement=100 * same / total)
        return result, outcomes, [info.name for info in store.manifest.teachers]


def _write_files(
    config: EvalConfig,
    model: str,
    outcomes: Outcomes,
    result: EvalResult,
    leading: Sequence[Html],
    teachers: Sequence[str],
) -> None:
    words = wording.TEACHER if teachers else wording.LABELS
    if config.predictions:
        with replacing(config.predictions) as scratch:
            write_rows(scratch, *outcomes.table(words.reference))
    if config.html:
        title = f"{public.name(model)} on {public.name(os.path.abspath(discovery.name_of(config.data)))}"
        write(config.html, page.build(title, outcomes, words, list(_facts(config, result, teachers)), leading))


def _facts(config: EvalConfig, result: EvalResult, teachers: Sequence[str]) -> Iterator[str]:
    if teachers:
        yield f"With no labels, the model is compared with its teacher, {' + '.join(map(public.name, teachers))}."
        yield "Where both are wrong alike, nothing shows here."
    elif result.map is not None:
        yield f"mAP is {result.map:.1f}, and F1 {result.f1:.1f}."
    else:
        yield f"Top-5 is {result.top5:.1f}%, and the mean recall of the classes {result.balanced:.1f}%."
    if result.false_accepts is not None:
        yield f"Of the images that belong to none of the classes, {result.false_accepts:.1f}% are given one."
    if result.neighbours:
        yield f"The {result.neighbours} nearest neighbours vote, and the confidence is a share of their votes."
    if result.left_out:
        yield f"The score leaves out {result.left_out:,} that the model has learnt from."
    if config.score_learnt:
        yield "The score counts what the model has learnt from too, which flatters it."
