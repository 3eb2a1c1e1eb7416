"""Objectives, extra objectives and transforms. Each is one file here with a subclass of `Method`, and has its name."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from logitcache import console, plugins
from logitcache.errors import ConfigError, suggestion
from logitcache.models.model import Model
from logitcache.training.methods.parts.contract import Method, Objective, Setup, Transform


class Unsuited(ConfigError):
    """A method cannot work with this teacher or this student."""


def key_of(method: type[Method]) -> str:
    if issubclass(method, Objective):
        return "objective"
    return "transform" if issubclass(method, Transform) else "extra_objectives"


def available(key: str) -> dict[str, type[Method]]:
    """The methods that can be named in `objective`, `transform` or `extra_objectives`."""
    return {name: method for name, method in plugins.discover(__name__, Method).items() if key_of(method) == key}


def find(key: str, name: str) -> type[Method]:
    known = available(key)
    if name in known:
        return known[name]
    if other := plugins.discover(__name__, Method).get(name):
        raise ConfigError(f"The method '{name}' goes in `{key_of(other)}`, not in `{key}`.")
    raise ConfigError(f"Unknown value '{name}' for {key}.{suggestion(name, known)} There are: {', '.join(known)}.")


def create(key: str, name: str, arguments: Mapping[str, Any], setup: Setup) -> Any:
    kind = find(key, name)
    try:
        config = kind.Config(**{str(argument): value for argument, value in arguments.items()})
    except ConfigError as error:
        where = f"extra_objectives.{name}" if key == "extra_objectives" else f"{key}_kwargs, for '{name}'"
        raise ConfigError(f"In {where}: {error}") from None
    if "embeddings" in kind.needs and not setup.embedding_size:
        raise Unsuited(
            f"The method '{name}' needs a teacher's embeddings. Store them in a new cache with "
            "`logitcache save -c embeddings`, or compute them with `distill --live`."
        )
    if "live" in kind.needs and setup.teacher is None:
        raise Unsuited(
            f"The method '{name}' looks inside a teacher. It needs `distill --live`, one teacher and backend=eager."
        )
    try:
        method = kind(config, setup)
    except ConfigError as error:
        raise Unsuited(str(error)) from error
    method.name = name
    return method


def create_extra(name: str, given: Mapping[str, Any], setup: Setup) -> Method | None:
    """From an entry of `extra_objectives`. An `optional` one is left out where it cannot work."""
    arguments = {key: value for key, value in given.items() if key not in ("weight", "optional")}
    try:
        return create("extra_objectives", name, arguments, setup)
    except Unsuited as error:
        if not given.get("optional"):
            raise
        console.say(f"Going on without the optional objective '{name}'. {error}")
        return None


def needs(extra_objectives: Iterable[str], transforms: Iterable[str] = ()) -> set[str]:
    kinds = [find("extra_objectives", name) for name in extra_objectives]
    kinds += [find("transform", name) for name in transforms]
    return {need for kind in kinds for need in kind.needs}


def apply_transforms(names: list[str], arguments: Mapping[str, Any], setup: Setup) -> Setup:
    """The setup with the transforms built and its student prepared by each in turn.

    Each argument goes to the transforms that have such a key.
    """
    if arguments and not names:
        raise ConfigError("transform_kwargs needs a transform. Add -c sandwich, or set `transform`.")
    known = {key for name in names for key in find("transform", name).Config.model_fields}
    for key in map(str, arguments):
        if key not in known:
            raise ConfigError(
                f"In transform_kwargs, for {', '.join(names)}: Unknown key '{key}'.{suggestion(key, known)}"
            )
    for name in names:
        if setup.transforms and (last := setup.transforms[-1]).must_be_last:
            if last.stands_alone or find("transform", name).must_be_last:  # type: ignore[attr-defined]
                raise ConfigError(_unchainable(last.name, name))
            raise ConfigError(f"The transform '{last.name}' must come last: write transform=[{name}, {last.name}].")
        if setup.transforms and find("transform", name).stands_alone:  # type: ignore[attr-defined]
            raise ConfigError(_unchainable(name, setup.transforms[-1].name))
        own = find("transform", name).Config.model_fields
        given = {key: value for key, value in arguments.items() if key in own}
        transform = create("transform", name, given, setup)
        setup = replace(setup, student=transform.prepare(setup.student), transforms=(*setup.transforms, transform))
    return setup


def _unchainable(first: str, second: str) -> str:
    return f"{first} and {second} cannot be chained. Train with {first}, then give its model to a run with {second}."


def exported(transforms: Iterable[Transform], model: Model) -> Model:
    for transform in reversed(list(transforms)):
        model = transform.export(model)
    return model


def variants(transforms: Iterable[Transform], model: Model) -> dict[str, Model]:
    """The further models of each transform, exported by the transforms before it."""
    remaining = list(transforms)
    found: dict[str, Model] = {}
    while remaining:
        transform = remaining.pop()
        found |= {name: exported(remaining, variant) for name, variant in transform.variants(model).items()}
        model = transform.export(model)
    return found
