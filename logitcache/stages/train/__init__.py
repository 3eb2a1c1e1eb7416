"""`train`: learn with no teacher, for a baseline or to make one."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from logitcache import console, files, migrations
from logitcache.cache.manifest import CHUNK_ROWS
from logitcache.config.commands import TrainConfig
from logitcache.config.data import for_tags
from logitcache.data import discovery, holdout, mirroring, shares
from logitcache.data.class_names import canonical
from logitcache.data.holdout import HeldOut
from logitcache.data.index import MEMO, index
from logitcache.data.listing import Root
from logitcache.data.samples import Samples
from logitcache.errors import ConfigError
from logitcache.models import clips, sigmoids, students
from logitcache.replay.pairing import Pairing
from logitcache.replay.train_data import TrainData
from logitcache.replay.view_loader import ViewLoader
from logitcache.report import shapes
from logitcache.runtime import ranks
from logitcache.runtime.devices import Compute
from logitcache.runtime.process_settings import puts_back_settings
from logitcache.runtime.ranks import World
from logitcache.stages.train.probe import probe
from logitcache.training import assemble, defaults, methods
from logitcache.training.fit import fit
from logitcache.training.outcome import TrainResult
from logitcache.training.output.run_folder import RunFolder, output_folder
from logitcache.training.validation_images import default_share, is_by_default


@puts_back_settings
def train(config: TrainConfig) -> TrainResult:
    """Starts the run in `output`, or resumes it."""
    if config.probe:
        return probe(config)
    if config.precision == "int8":
        raise ConfigError("precision=int8 is for frozen models, and `train` has none. To train for int8, add -c qat.")
    compute = Compute.set_up(config)
    path = output_folder("train", config.model, config)
    with ranks.joined(compute.device) as world, RunFolder.open(path, config, world) as folder:
        config = defaults.as_begun(config, folder.resumed)
        result = fit(_run_spec(config, folder, world), config, folder, compute, world)
        if world.leads:
            shapes.write(result.shapes)
            shutil.rmtree(path / MEMO, ignore_errors=True)
        return result


def _run_spec(config: TrainConfig, folder: RunFolder, world: World) -> assemble.RunSpec:
    if not config.label_weight and not config.extra_objectives:
        raise ConfigError("With label_weight=0 nothing would be learnt. Add -c simclr or -c moco.")
    if folder.resumed:  # its identity shows whether the data is read as it was
        config = config.model_copy(update={"trust_data": True})
    listings = discovery.listings_of(config.data, [], config)
    roots, memo = discovery.roots_of(listings), folder.path / MEMO
    start, hears = world.rank / world.size, config.hears and config.modality == "video"
    everything = index(
        listings, config, strict=config.strict, memo=memo, start=start, refuse_dark=not folder.resumed, hears=hears
    ).samples
    labels = {canonical(name): number for number, name in enumerate(everything.classes)}
    resumes_share = bool(folder.resumed) and is_by_default(config, None, folder.resumed)
    samples, held_out = _split(config, everything, roots, 0 if resumes_share else config.val_fraction, folder.resumed)
    share = None
    if is_by_default(config, held_out, folder.resumed):
        share = default_share((samples, roots), labels, np.zeros(len(samples), bool), False, folder.resumed)
    if share:
        samples, held_out = samples.take(~share.mask), (share.samples, roots)
    multi_label = samples.is_tagged or config.lists_tags
    stated = samples.tags(labels) if multi_label else samples.labels(labels)
    identity = {
        "images": samples.digest(),
        "labels": files.checksum(files.pack([samples.classes, stated.tobytes()])),
        "task": "multilabel" if multi_label else "single",
    }
    if folder.resumed:
        migrations.refuse_misread_run(folder.path, folder.resumed["identity"], identity, discovery.name_of(config.data))
    data = samples.facts()
    model = assemble.new_student(config.model, samples.classes if config.label_weight else [], config, data)
    model = sigmoids.as_student(model, multi_label)
    is_open = "hflip" not in config.model_fields_set and config.augment != "plain" and config.label_weight
    unflipped = mirroring.recipe_keys(samples, roots) if is_open else {}
    recipe = config.resolve_recipe(data, model.size, unflipped, clips=[model.clip])
    clips.warn_of_padding(recipe, data)
    if config.label_weight and (risky := ", ".join(recipe.label_changing())):
        console.say(f"The recipe uses {risky}. If labels depend on left and right or on colour, add -c gentle.")
    pairing = Pairing(config.seed, [len(samples)], recipe.block_epochs)
    loader = ViewLoader(
        samples, roots, recipe, pairing, model.size, labels, tag_classes=len(labels) if multi_label else 0
    )
    epochs = config.epochs or defaults.epochs(data, students.is_pretrained(model))
    if not config.epochs and not folder.resumed:
        clips.require_coverage(recipe, samples, epochs)
    return assemble.RunSpec(
        command="train",
        student=config.model,
        model=model,
        data=TrainData(loader, range(epochs), CHUNK_ROWS, np.zeros(len(samples), bool)),
        epochs=epochs,
        held_out=held_out,
        val_fraction=config.val_fraction if resumes_share or not share else share.fraction,
        holds_out=share.kind if share else None,
        identity=identity,
        notes={"data": Path(discovery.name_of(config.data)).name, "pixel_range": config.pixel_range},
    )


def _split(
    config: TrainConfig, samples: Samples, roots: tuple[Root, ...], fraction: float, resumed: dict[str, Any] | None
) -> tuple[Samples, HeldOut | None]:
    """The images to train on, and those to validate on."""
    name = discovery.name_of(config.data)
    if config.label_weight and len(samples.classes) < 2:
        raise ConfigError(
            f"`train` needs two classes or more, unlike {name}. For images with no labels, add -c simclr or -c moco."
        )
    # An extra objective may learn from images with no label.
    self_supervised = "twins" in methods.needs(config.extra_objectives, config.transforms)
    useless = (samples.rows["label"] < 0) & (not self_supervised)
    if useless.any():
        console.say(f"Leaving out {useless.sum():,} image(s) with no label.")
    held = shares.held_out(samples, roots, fraction, resumed=resumed if fraction else None) & ~useless
    training = samples.take(~held & ~useless) if held.any() or useless.any() else samples
    if fraction:
        holdout.require_both(int(held.sum()), len(training), fraction)
        return training, (samples.take(held), roots)
    if not len(training):
        raise ConfigError(f"{name} has no images to learn from: they need labels.")
    settings = for_tags(config, samples.classes) if samples.is_tagged else config
    return training, holdout.own_folder(config.val, config.data, config, settings)
