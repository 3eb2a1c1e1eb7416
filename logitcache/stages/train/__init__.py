"""`train`: learn with no teacher, for a baseline or to make one."""

import shutil
from pathlib import Path

import numpy as np

from logitcache import console, files
from logitcache.cache.manifest import CHUNK_ROWS
from logitcache.config.commands import TrainConfig
from logitcache.data import holdout, sources
from logitcache.data.index import MEMO, index
from logitcache.data.names import canonical
from logitcache.errors import ConfigError
from logitcache.replay.pairing import Pairing
from logitcache.replay.view_loader import ViewLoader
from logitcache.report import shapes
from logitcache.runtime import ranks
from logitcache.runtime.devices import Compute
from logitcache.stages.train.probe import probe
from logitcache.training import extras, fitting
from logitcache.training.fitting import RunSpec
from logitcache.training.outcome import TrainResult
from logitcache.training.schedule import TrainData


def train(config: TrainConfig) -> TrainResult:
    """Starts the run in `output`, or resumes it."""
    if config.probe:
        return probe(config)
    compute = Compute.set_up(config)
    with ranks.joined(compute.device) as world:
        listings = sources.listings_of(config.data, [], config)
        roots, memo = sources.roots_of(listings), fitting.output_folder("train", config.model, config) / MEMO
        samples = index(listings, config, strict=config.strict, memo=memo, start=world.rank / world.size).samples
        if config.label_weight and len(samples.classes) < 2:
            raise ConfigError(
                f"`train` needs two classes or more, unlike {sources.name_of(config.data)}. "
                "For images with no labels, add -c simclr or -c moco."
            )
        # An extra objective may learn from images with no label.
        useless = (samples.rows["label"] < 0) & ("twins" not in extras.needs(config.extra_objectives))
        if unlabelled := np.count_nonzero(useless):
            console.say(f"Leaving out {unlabelled:,} image(s) with no label.")
        held = samples.held_out(config.val_fraction)
        held_out = (
            (samples.take(held), roots) if config.val_fraction else holdout.own_folder(config.val, config.data, config)
        )
        if held.any() or unlabelled:
            samples = samples.take(~held & ~useless)
        if not config.label_weight and not config.extra_objectives:
            raise ConfigError("With label_weight=0 nothing would be learnt. Add -c simclr or -c moco.")
        if not len(samples) and not config.val_fraction:
            raise ConfigError(f"{sources.name_of(config.data)} has no images to learn from: they need labels.")
        if config.val_fraction:
            holdout.require_both(int(held.sum()), len(samples), config.val_fraction)

        model = fitting.new_student(
            config.model, samples.classes if config.label_weight else [], config, samples.short_side()
        )
        recipe = config.resolve_recipe(samples.short_side(), model.size)
        if config.label_weight and (risky := ", ".join(recipe.label_changing())):
            console.say(f"The recipe uses {risky}. If labels depend on left and right or on colour, add -c gentle.")
        labels = {canonical(name): place for place, name in enumerate(samples.classes)}
        loader = ViewLoader(
            samples, roots, recipe, Pairing(config.seed, [len(samples)], recipe.block_epochs), model.size, labels
        )
        epochs = config.epochs or (10 if model.trained and model.architecture else 50)
        course = RunSpec(
            command="train",
            spec=config.model,
            model=model,
            material=TrainData(loader, range(epochs), CHUNK_ROWS, np.zeros(len(samples), bool)),
            epochs=epochs,
            held_out=held_out,
            val_fraction=config.val_fraction,
            identity={
                "images": samples.digest(),
                "labels": files.checksum(files.pack([samples.classes, samples.labels(labels).tobytes()])),
            },
            notes={"data": Path(sources.name_of(config.data)).name, "pixel_range": config.pixel_range},
        )
        result = fitting.fit(course, config, compute, world)
        if world.leads:
            shapes.write(result.shapes)
            shutil.rmtree(memo, ignore_errors=True)
        return result
