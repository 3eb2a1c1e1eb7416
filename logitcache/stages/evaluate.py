"""`eval`: score a model on labelled images, or by its agreement with a teacher."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace

import torch

from logitcache import console, public
from logitcache.config.commands import EvalConfig
from logitcache.config.data import for_tags
from logitcache.config.prompts import prompts_of
from logitcache.data import discovery, shares
from logitcache.data.index import index
from logitcache.data.learnt import Learnt, unseen
from logitcache.errors import ConfigError
from logitcache.models import clips, hooks, loading, sigmoids
from logitcache.models.checkpoints.from_checkpoint import with_known_inputs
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
        pixel_range = config.pixel_range or model.notes.get("pixel_range")
        listings = discovery.with_pixel_range(found.listings, pixel_range)
        everything, roots = index(listings, config, hears=model.hears).samples, discovery.roots_of(listings)
        held = shares.held_out_from([model.notes], everything, roots, config.val_fraction)
        given = everything.take(held) if config.val_fraction else everything
        learnt = None if config.score_learnt else Learnt.of_models([model.notes])
        if learnt and model.notes.get("validated_on_training_set") and learnt.is_exactly(given):
            console.say("This is a training score, like those of the model's run.")
            learnt = None
        samples = unseen(given, roots, learnt, model.name)
        audible.require(model, samples, roots, config)
        left_out = len(given) - len(samples)
        size = (
            -(-config.batch_size // world.size) if config.batch_size else ensemble.scoring_batch(model, compute.device)
        )
        if model.headless or config.neighbours or config.reference is not None:
            model = hooks.features_alone(model)
            voters = other_images(config, model, found.has_validation and not config.val_fraction)
            if voters and config.reference is not None and not voters[0].classes:
                raise ConfigError(f"The reference {discovery.name_of(config.reference)} has no labelled images.")
            voters = voters or (everything.take(~held) if held.any() else samples, roots)
            tagged = voters[0].is_tagged or config.lists_tags
            validation = scorers.by_neighbours(model, (samples, roots), voters, config.neighbours, tagged)
        else:
            model = model.read_as(sigmoids.decide(config.task, [model], samples.is_tagged))
            class_shares.fit(model, samples, roots, config, compute)
            labels = order_check.label_index(model, outputs, samples, listings, config.class_map, compute.device)
            model = replace(model, classes=outputs.named())
            if config.cache is not None and not (samples.class_places(labels) >= 0).any():
                store = TargetStore(config.cache)
                outcomes = disagreements.with_teacher(model, (samples, roots), store, config, compute, world, size)
                result = _by_agreement(outcomes, left_out)
                if world.leads:
                    _write_files(
                        config, model.name, outcomes, result, leading, [t.name for t in store.manifest.teachers]
                    )
                return result
            if not samples.classes:
                raise ConfigError(
                    f"The images of {discovery.name_of(config.data)} have no labels. Name the folders after the "
                    "model's classes, or give the --cache whose teacher it should agree with."
                )
            validation = scorers.by_head(model, (samples, roots), labels, config.restrict_classes)
        if config.cache is not None:
            console.say("The cache is not used, since the images have labels to score by.")
        if isinstance(validation, TagValidation) and validation.stated_thresholds is None:
            console.say(f"{model.name} has no thresholds, so a tag counts from 50%, as in `predict`.")
            validation.stated_thresholds = torch.full((len(validation.classes),), 0.5, dtype=torch.float64)
        network = forward.frozen(model, forward.fastest(model, validation.samples, roots, compute))
        scores = validation.score(network, compute.device, world, size)
        outcomes = validation.outcomes(world)
        result = EvalResult(
            **asdict(scores),
            images=len(validation.samples),
            neighbours=validation.neighbours,
            left_out=left_out,
            precision=outcomes.precision(),
            confusions=outcomes.confusions(),
        )
        if world.leads:
            _write_files(config, model.name, outcomes, result, leading)
    return result


def _by_agreement(outcomes: Outcomes, left_out: int) -> EvalResult:
    same, total = outcomes.agreeing()
    return EvalResult(
        top1=None,
        top5=None,
        balanced=None,
        loss=None,
        recall=None,
        images=len(outcomes.samples),
        neighbours=None,
        left_out=left_out,
        precision=outcomes.precision(),
        confusions=outcomes.confusions(),
        agreement=100 * same / total,
    )


def _write_files(
    config: EvalConfig,
    model: str,
    outcomes: Outcomes,
    result: EvalResult,
    leading: Sequence[Html],
    teachers: Sequence[str] = (),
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
    if result.neighbours:
        yield f"The {result.neighbours} nearest neighbours vote, and the confidence is a share of their votes."
    if result.left_out:
        yield f"The score leaves out {result.left_out:,} that the model has learnt from."
    if config.score_learnt:
        yield "The score counts what the model has learnt from too, which flatters it."
