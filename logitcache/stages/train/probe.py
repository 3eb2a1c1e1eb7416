"""`train -c probe`: a teacher from a few labels, as a linear head on a frozen backbone."""

import contextlib
import json
import time
from collections import Counter
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from logitcache import console, files, public
from logitcache.config.commands import OTHER_LOSS, TrainConfig
from logitcache.config.prompts import prompts_of
from logitcache.config.teacher import PromptConfig
from logitcache.config.training import LossConfig, OptimizerConfig, OutputConfig, StepConfig
from logitcache.data import copies, discovery, holdout, shares
from logitcache.data.class_names import canonical
from logitcache.data.index import index
from logitcache.data.learnt import NAME as LEARNT
from logitcache.data.learnt import Learnt, unseen
from logitcache.data.samples import Samples
from logitcache.errors import ConfigError, LogitcacheError, some
from logitcache.models import loading, students, weights
from logitcache.models.classes import catch_all, matching
from logitcache.models.model import Model
from logitcache.models.notes import ModelNotes
from logitcache.models.teachers import probe_backbones
from logitcache.models.teachers.borrowing import leaves_untouched
from logitcache.models.teachers.probe_backbones import Backbone, backbone_of
from logitcache.outputs import RunFiles
from logitcache.runtime import ranks
from logitcache.runtime.devices import Compute
from logitcache.scoring import chance, forward, scorers
from logitcache.scoring.outcomes import Confusion, commonest_confusions
from logitcache.scoring.top1 import Scores
from logitcache.stages.train import stored_embeddings
from logitcache.training import logistic
from logitcache.training.outcome import Shape, TrainResult
from logitcache.training.output import lock
from logitcache.training.tasks.classification import class_weights

_UNUSED = {
    *(key for group in (OptimizerConfig, StepConfig, LossConfig, OutputConfig) for key in group.model_fields),
    *("epochs", "start_size", "drop_path", "recalibrate_bn", "views_per_decode", "decoded_mb"),
    *("render", "resident_mb", "graphs", "fit_head", "augment"),
} - {"class_weights", "output"}


@dataclass(frozen=True, kw_only=True)
class ProbeResult(TrainResult):
    """What `train -c probe` returns. `top1` and the other scores are about validation data, as in any run."""

    cross_validated_top1: float | None
    """Percent of the labelled images that a head fitted without them gets right. None with one image a class."""
    cross_validated_images: int
    confusions: list[Confusion]
    """The commonest mistakes among those."""
    penalty: float
    temperature: float


@leaves_untouched("model")
def probe(config: TrainConfig) -> ProbeResult:
    """Fits the head, unless `output` holds this very probe already. Of several ranks, the first does the work."""
    if config.modality != "image":
        raise ConfigError("A probe is fitted to images. For clips, fine-tune the model with `train`.")
    if unused := sorted(_UNUSED & config.model_fields_set):
        console.warn(f"A probe trains nothing but a linear head, so it ignores {some(unused, 10)}.")
    if not config.pretrained:
        raise ConfigError("A probe needs a pretrained backbone. Leave out --no-pretrained.")
    compute = Compute.set_up(config)
    output = config.output or Path("runs", f"probe-{loading.short_name(config.model)}")
    with ranks.joined(compute.device) as world, lock.claimed(output, world):
        return world.broadcast(_probe(config, output / "model", compute) if world.leads else None)


def _probe(config: TrainConfig, folder: Path, compute: Compute) -> ProbeResult:
    started = time.monotonic()
    prompts = prompts_of(PromptConfig(class_names=config.class_names, templates=config.templates, other=config.other))
    listings = discovery.listings_of(config.data, [], config)
    roots = discovery.roots_of(listings)
    # A finished probe that does not list its images went by the hashes alone, and is known again that way.
    by_hashes = "learnt" not in (earlier := loading.read_notes(folder)) and bool(earlier)
    samples, held_out = _labelled(config, index(listings, config, strict=config.strict).samples, roots, by_hashes)
    loaded = probe_backbones.load(config.model, config)
    names = prompts.names if prompts else catch_all.appended(_classes(config, loaded, samples), config.other)
    places = _places(samples, names)
    labels = samples.labels(places)
    by_class = class_weights(config.class_weights, labels, places, len(names))
    backbone = backbone_of(loaded, names, prompts, compute.device, config.keep_head)
    identity = _identity(config, backbone, samples, held_out) | {"prompts": prompts and prompts.model_dump()}
    identity |= {"other": config.other, "keep_head": config.keep_head or None}
    if finished := _finished(folder, identity):
        console.say(f"{folder.parent} is complete.")
        return _result(folder, finished)

    learnt = Learnt.of(samples, roots)
    if inherited := Learnt.of_models([backbone.model.notes]):
        learnt += inherited
    if held_out and not config.score_learnt:
        held_out = unseen(*held_out, learnt, "the probe"), held_out[1]

    def embed(own: Samples) -> torch.Tensor:
        fast = forward.fastest(backbone.model, own, roots, compute)
        return forward.outputs_on(backbone.model, own, roots, config, fast, "embedding")

    embeddings = stored_embeddings.of(config.cache, samples, embed) if config.cache else embed(samples)
    features, prior = backbone.features_and_prior(embeddings)
    tensors = (features, torch.from_numpy(labels), by_class[labels], prior)
    fit = logistic.fit(
        logistic.Problem(*(tensor.to(compute.device) for tensor in tensors)), config.seed, copies.groups(samples, roots)
    )
    if not config.trust_data:
        _require_better_than_chance(fit)
    if config.other and not prompts:
        fit.bias[-1] += catch_all.threshold(fit.held_out_logits, fit.held_out_labels, len(names) - 1, OTHER_LOSS)
    model = backbone.with_head(fit.weight.cpu(), fit.bias.cpu(), fit.temperature)
    scores = _score(model, held_out, config, compute) if held_out else None
    parameters, macs = students.cost(model)
    whole, note = learnt.stored()
    notes: ModelNotes = {
        "learnt": note,
        "command": "train",
        "recipe": json.loads(json.dumps(config.given_recipe())),  # for `save`
        "data": Path(discovery.name_of(config.data)).name,
        "val_fraction": config.val_fraction,
        "pixel_range": config.pixel_range,
        "images": len(samples),
        "parameters": parameters,
        "macs": macs,
        "size": model.size,
        "epoch": 0,
        "validation_images": len(held_out[0]) if held_out else 0,
        "scores": asdict(scores) if scores else None,
        "backbone": public.name(backbone.model.name),
        "probe": _findings(fit, names),
        "identity": identity,
        "seconds": time.monotonic() - started,
    }
    if config.other:
        notes["other"] = config.other
    RunFiles(folder.parent).write(folder.parent / LEARNT, whole)
    _write(backbone, model, folder, notes)
    return _result(folder, notes)


def _labelled(
    config: TrainConfig, samples: Samples, roots: Any, by_hashes: bool
) -> tuple[Samples, holdout.HeldOut | None]:
    """The images to learn from, and those to validate on."""
    labelled = samples.rows["label"] >= 0
    if samples.is_tagged or config.lists_tags:
        raise ConfigError(
            "A probe picks one class, and this is multi-label. Leave out -c probe. "
            "With --set freeze_epochs=N the first N epochs train the head alone."
        )
    if len(samples.classes) < (1 if config.class_names is not None or config.keep_head else 2):
        raise ConfigError(
            f"A probe needs labelled images of two classes or more, unlike {discovery.name_of(config.data)}. "
            "With no labels, use --class-names in `save`."
        )
    if not labelled.all():
        console.say(f"Leaving out {np.count_nonzero(~labelled):,} image(s) with no label.")
    held = (
        samples.held_out(config.val_fraction)
        if by_hashes
        else labelled & shares.held_out(samples, roots, config.val_fraction)
    )
    if config.val_fraction:
        holdout.require_both(int(held.sum()), int((labelled & ~held).sum()), config.val_fraction)
    held_out = (samples.take(held), roots) if held.any() else holdout.own_folder(config.val, config.data, config)
    samples = samples.take(labelled & ~held)
    _, firsts = np.unique(samples.rows[["hash", "label"]], return_index=True)
    if len(firsts) < len(samples):
        console.say(f"Leaving out {len(samples) - len(firsts):,} exact cop(ies) of other images.")
    return samples.take(firsts), held_out


def _classes(config: TrainConfig, model: Model, samples: Samples) -> list[str]:
    if not config.keep_head:
        return samples.classes
    if not (model.classes and probe_backbones.can_keep_head(model)):
        raise ConfigError(f"keep_head is for a timm model that names its classes, unlike {model.name}. Leave it out.")
    known = set(map(canonical, model.classes))
    return [*model.classes, *(name for name in samples.classes if canonical(name) not in known)]


def _places(samples: Samples, names: list[str]) -> dict[str, int]:
    """Each class's output, by canonical name."""
    found = matching.match(samples.classes, matching.Outputs("--class-names", len(names), names), guess="never")
    if strangers := [name for name in samples.classes if name not in found]:
        raise ConfigError(f"The data has classes that --class-names lacks: {some(strangers)}. Add them there.")
    own = {canonical(name): place for place, name in enumerate(names)}
    return own | {canonical(name): places[0] for name, places in found.items()}


def _identity(
    config: TrainConfig, backbone: Backbone, samples: Samples, held_out: holdout.HeldOut | None
) -> dict[str, Any]:
    keys = ("seed", "class_weights", "model_kwargs", "restrict_classes", "pixel_range")
    return {
        **{key: getattr(config, key) for key in keys},
        "recipe": config.given_recipe(),
        "img_size": backbone.model.size,
        "backbone": weights.fingerprint(backbone.model.module),
        "images and labels": _digest(samples),
        "validation images": held_out and _digest(held_out[0]),
    }


def _digest(samples: Samples) -> str:
    return files.checksum(files.pack([samples.digest(), samples.classes, samples.rows["label"].tobytes()]))


def _finished(folder: Path, identity: dict[str, Any]) -> ModelNotes | None:
    """The notes of this probe if it is there. Nothing is overwritten, as a cache may need it as its teacher."""
    if not folder.exists() and not (folder.parent / "log.jsonl").exists():
        return None
    notes = loading.read_notes(folder)
    if "probe" not in notes:
        raise ConfigError(f"{folder.parent} holds another run or model. Give another --output.")
    if changed := [
        key for key, value in json.loads(json.dumps(identity)).items() if notes["identity"].get(key) != value
    ]:
        raise ConfigError(f"{folder.parent} holds a probe that differs in {some(changed)}. Give another --output.")
    return notes


def _score(model: Model, held_out: holdout.HeldOut, config: TrainConfig, compute: Compute) -> Scores:
    validation = scorers.by_class_names(model, held_out, config.restrict_classes)
    batch_size = forward.batch_size(model, config, compute)
    compute = forward.fastest(model, *held_out, compute)
    return validation.score(forward.frozen(model, compute), compute.device, ranks.World(), batch_size)


def _require_better_than_chance(fit: logistic.Fit) -> None:
    labels = fit.held_out_labels.tolist()
    if len(counts := Counter(labels)) < 2:
        return
    hits = [label for label, answer in zip(labels, fit.held_out_predictions.tolist()) if label == answer]
    standing = chance.by_recall(sum(1 / counts[label] for label in hits) / len(counts), counts.values())
    if chance.is_luck(standing, len(labels)):
        raise LogitcacheError(
            f"The probe is no better than chance, so none is written: its {standing.metric} on {len(labels):,} "
            f"held-out images is {standing.score:.0%}, and guessing gets {standing.chance:.0%}. Copies were held out "
            "together. Check the labels, label more, or try another backbone. "
            "To write it anyway: --set trust_data=true"
        )


def _findings(fit: logistic.Fit, names: list[str]) -> dict[str, Any]:
    pairs = list(zip(fit.held_out_labels.tolist(), fit.held_out_predictions.tolist()))
    confusions = commonest_confusions(fit.held_out_labels, fit.held_out_predictions, names)
    top1 = 100 * (1 - sum(label != other for label, other in pairs) / len(pairs)) if pairs else None
    if top1 is None:
        console.warn(
            "With one distinct image a class nothing is held out, so the probe is neither tested nor calibrated."
        )
    elif top1 <= 100 * max(Counter(label for label, _ in pairs).values()) / len(pairs):
        console.warn("The probe does no better than naming the largest class. Label more, or try another backbone.")
    return {
        "cross_validated_top1": top1,
        "cross_validated_images": len(pairs),
        "confusions": [list(astuple(each)) for each in confusions],
        "penalty": fit.penalty,
        "temperature": fit.temperature,
    }


def _write(backbone: Backbone, model: Model, folder: Path, notes: ModelNotes) -> None:
    """The folder appears whole or not at all, and only once it has given the model's outputs."""
    scratch = folder.with_name(f".probe{files.PARTIAL}")
    draft = scratch / folder.name
    files.remove_tree(scratch)  # of a command that was killed
    with contextlib.ExitStack() as undo:
        undo.callback(files.remove_tree, scratch)
        backbone.write(model, draft, notes)
        model.module.cpu()
        expected, got = model.try_on(model.example()), loading.load(draft).try_on(model.example())
        if not torch.allclose(got, expected, atol=1e-3 * max(1.0, float(expected.abs().max()))):
            raise ConfigError(f"{model.name} computes something else once it is saved, so it cannot take a probe.")
        draft.rename(folder)


def _result(folder: Path, notes: ModelNotes) -> ProbeResult:
    scores = notes["scores"] or dict.fromkeys(("top1", "top5", "balanced", "loss", "recall"))
    findings = dict(notes["probe"])
    findings["confusions"] = [Confusion(*each) for each in findings["confusions"]]
    return ProbeResult(
        model=str(folder),
        **scores,
        neighbours=None,
        validation_images=notes.get("validation_images", 0),
        best_epoch=0,
        epochs=0,
        steps=0,
        parameters=notes["parameters"],
        macs=notes["macs"],
        seconds=notes["seconds"],
        shapes=[Shape(str(folder), scores["top1"], notes["parameters"], notes["macs"])],
        **findings,
    )
