"""A shipped preset may be improved, while the caches and runs that began with its earlier form go on with that."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from logitcache import console
from logitcache.config import presets
from logitcache.config.recipe import Recipe
from logitcache.text import read_yaml


def build(command: str, names: Sequence[str], overrides: Sequence[str], flags: dict[str, Any]) -> Any:
    """The command's settings, from whichever form of its presets is closer to the recipe of its cache or run."""
    config = presets.build(command, names, overrides, **flags)
    earlier_names = [_earlier(name) for name in names]
    if earlier_names == list(names) or not (recipe := _recipe_in_use(command, config)):
        return config
    earlier = presets.build(command, earlier_names, overrides, **flags)
    if _differences(earlier, recipe) >= _differences(config, recipe):
        return config
    console.say("Using the preset as an earlier version shipped it, since this cache or run began with that.")
    return earlier


def _earlier(name: str) -> str:
    shipped = None if Path(name).is_file() else presets.shipped().get(name.removesuffix(".yaml"))
    if shipped and (earlier := shipped.parent / "earlier" / shipped.name).is_file():
        return str(earlier)
    return name


def _recipe_in_use(command: str, config: Any) -> dict[str, Any]:
    """Empty where the command starts afresh."""
    from logitcache.cache import manifest

    if command in ("train", "distill"):
        from logitcache.stages.distill.students import one_config_each
        from logitcache.training.run_folder import SETTINGS, output_folder

        if command == "distill" and isinstance(config.student, list | tuple):
            settings = next(iter(one_config_each(config))) / SETTINGS
        else:
            settings = output_folder(command, config.model if command == "train" else config.student, config) / SETTINGS
        if settings.is_file() and isinstance(sections := read_yaml(settings), dict) and command in sections:
            return dict(sections[command])
    if command in ("save", "plan", "distill") and (config.cache / manifest.NAME).is_file():
        return manifest.Manifest.read(config.cache).recipe.model_dump(mode="json")
    return {}


def _differences(config: Recipe, recipe: dict[str, Any]) -> int:
    given = config.model_dump(mode="json", include=set(config.given_recipe()))
    return sum(recipe.get(key) != value for key, value in given.items())
