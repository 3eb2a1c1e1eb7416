"""`eval`: score a model on labelled images."""

from dataclasses import asdict, dataclass, replace

import torch

from logitcache import console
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
from logitcache.outputs import replacing, require_free
from logitcache.runtime import ranks
from logitcache.runtime.devices import Compute
from logitcache.runtime.process_settings import puts_back_settings
from logitcache.scoring import audible, class_shares, forward, order_check, scorers
from logitcache.scoring.tagged import TagValidation
from logitcache.scoring.voters import other_images
from logitcache.text import write_rows


@dataclass(frozen=True)
class EvalResult:
    """Accuracies are in percent."""

    top1: float
    top5: float
    balanced: float
    """The mean of `recall`."""
    loss: float
    recall: dict[str, float]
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


@puts_back_settings
@leaves_untouched("model")
def evaluate(config: EvalConfig) -> EvalResult:
    require_free(config, "predictions")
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
        samples = given if config.score_learnt else unseen(given, roots, Learnt.of_models([model.notes]), model.name)
        audible.require(model, samples, roots, config)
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
            validation = scorers.by_head(model, (samples, roots), labels, config.restrict_classes)
        if isinstance(validation, TagValidation) and validation.stated_thresholds is None:
            console.say(f"{model.name} has no thresholds, so a tag counts from 50%, as in `predict`.")
            validation.stated_thresholds = torch.full((len(validation.classes),), 0.5, dtype=torch.float64)
        network = forward.frozen(model, forward.fastest(model, validation.samples, roots, compute))
        size = (
            -(-config.batch_size // world.size) if config.batch_size else ensemble.scoring_batch(model, compute.device)
        )
        scores = validation.score(network, compute.device, world, size)
        if config.predictions:
            header, rows = validation.table(world)
            if world.leads:
                with replacing(config.predictions) as scratch:
                    write_rows(scratch, header, rows)
    return EvalResult(
        **asdict(scores),
        images=len(validation.samples),
        neighbours=validation.neighbours,
        left_out=len(given) - len(samples),
    )
