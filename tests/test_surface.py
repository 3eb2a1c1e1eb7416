"""The public surface changes only on purpose. `python tests/test_surface.py` takes a new snapshot.

What has gone from the snapshot, or changed in it, needs its upgrade step in CHANGELOG.md.
"""

import dataclasses
import inspect
import json
from pathlib import Path

import logitcache
from logitcache import reader
from logitcache.cli import main
from logitcache.config import presets
from logitcache.config.commands import COMMANDS
from logitcache.exporting.ranking import Candidate
from logitcache.replay import loader
from logitcache.stages import check, demo, distill, plan, predict
from logitcache.stages.train.probe import Confusion, ProbeResult
from logitcache.training import methods, outcome

SNAPSHOT = Path(__file__).with_name("surface.json")
RETURNED = [
    reader.Records,
    loader.Loader,
    loader.Dataset,
    check.Problem,
    plan.Choice,
    outcome.Shape,
    distill.DivergedRun,
    demo.DemoResult,
    demo.Contestant,
    predict.Prediction,
    ProbeResult,
    Confusion,
    Candidate,
]
INTERNAL = {
    "Batch": {
        "other_images",
        "records",
        "views",
        "targets",
        "part",
        "map",
        "of",
        "split",
        "tensors",
        "with_tensors",
        "main_labels",
    }
}


def parameters(function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if each.kind is each.KEYWORD_ONLY else place
        yield f"({each.name}: {where}{'' if each.default is each.empty else f' = {each.default!r}'})"


def keys(settings):
    for key, field in settings.model_fields.items():
        yield (
            key
            if field.is_required()
            else f"{key} = {json.dumps(field.get_default(call_default_factory=True), default=str)}"
        )


def members(thing):
    if inspect.isfunction(thing):
        yield from parameters(thing)
        return
    if thing in (logitcache.Cache, logitcache.Teacher):
        yield from parameters(thing)
    if hasattr(thing, "model_fields"):  # their keys are listed by command
        return
    fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    for name in {*fields, *vars(thing)} - INTERNAL.get(thing.__name__, set()):
        if not name.startswith("_"):
            yield name
            if inspect.isfunction(member := getattr(thing, name, None)):
                yield from (name + text for text in parameters(member))


def surface():
    found = {
        thing.__name__: members(thing) for thing in [*(getattr(logitcache, n) for n in logitcache.__all__), *RETURNED]
    }
    found |= {"exports": logitcache.__all__, "presets": presets.shipped()}
    for name, command in main.commands.items():
        found[f"flags of {name}"] = [
            flag for option in command.params for flag in (*option.opts, *option.secondary_opts)
        ]
        found[f"keys of {name}"] = keys(COMMANDS[name])
    for seam, key in {"objectives": "objective", "extras": "extra_objectives", "transforms": "transform"}.items():
        for name, method in methods.available(key).items():
            found[f"{seam}: {name}"] = keys(method.Config)
    return {name: sorted(entries) for name, entries in sorted(found.items())}


def lacking(wanted, have):
    gaps = {name: sorted(set(entries) - set(have.get(name, ()))) for name, entries in wanted.items()}
    return {name: entries for name, entries in gaps.items() if entries or name not in have}


def test_nothing_public_has_gone_or_changed():
    assert lacking(json.loads(SNAPSHOT.read_text()), surface()) == {}


def test_nothing_has_become_public_unnoticed():
    assert lacking(surface(), json.loads(SNAPSHOT.read_text())) == {}


if __name__ == "__main__":
    SNAPSHOT.write_text(json.dumps(surface(), indent=1) + "\n")
