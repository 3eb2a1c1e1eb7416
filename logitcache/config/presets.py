"""Builds a command's settings: defaults, then presets in order, then `--set`, then flags."""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from logitcache import console
from logitcache.config.commands import COMMANDS
from logitcache.config.fields import spelled_out
from logitcache.errors import ConfigError, suggestion
from logitcache.text import parse_yaml, read_yaml

RUN_SETTINGS = "config.yaml"  # in a run's folder; it works as a preset


def shipped() -> dict[str, Path]:
    files = resources.files("logitcache.configs").iterdir()
    return {file.name.removesuffix(".yaml"): Path(str(file)) for file in files if file.name.endswith(".yaml")}


def build(command: str, presets: Sequence[str] = (), overrides: Sequence[str] = (), **flags: Any) -> Any:
    values: dict[str, Any] = {}
    for name in presets:
        preset = _preset(name, command)
        if isinstance(preset.get("transform"), str) and values.get("transform") not in (None, preset["transform"]):
            console.warn(
                f"The preset '{name}' replaces the transform {values['transform']}. To chain them, list both: "
                f"--set 'transform=[{values['transform']}, {preset['transform']}]'."
            )
        _merge(values, preset)
    seen = set()
    for override in overrides:
        key = override.partition("=")[0].strip().replace("-", "_")
        if key in flags or (key in seen and not key.startswith("extra_objectives")):
            winner = f"--{key.replace('_', '-')}" if key in flags else f"--set {override}"
            console.warn(f"{key} is given more than once. {winner} wins.")
        seen.add(key)
        _merge(values, _override(override))
    if {*flags, *seen} & {"val", "val_fraction"} == {"val"}:  # images that are named replace a preset's held-out share
        values.pop("val_fraction", None)
    if seen & {"lr", "lr_base", "opt"} and "relative_lr" not in seen:  # and a rate of one's own replaces a run's
        values.pop("relative_lr", None)
    return COMMANDS[command](**{**values, **flags})


def _merge(values: dict[str, Any], later: dict[str, Any]) -> None:
    for key, value in later.items():
        if key == "extra_objectives" and isinstance(value, dict):
            value = spelled_out(value)
        if isinstance(value, dict) and value and isinstance(values.get(key), dict):
            values[key] = dict(values[key])
            _merge(values[key], value)
        else:
            values[key] = value


def _override(text: str) -> dict[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise ConfigError(f"--set takes key=value, not '{text}'.")
    parsed = parse_yaml(value, f"--set {key}")
    outer, *inner = key.strip().split(".")
    for name in reversed(inner):
        parsed = {name: parsed}
    return {outer.replace("-", "_"): parsed}


def _preset(name: str, command: str) -> dict[str, Any]:
    path = Path(name) if Path(name).is_file() else shipped().get(name.removesuffix(".yaml"))
    if path is None:
        raise ConfigError(f"No preset file or shipped preset '{name}'. Shipped: {', '.join(sorted(shipped()))}.")
    content = read_yaml(path)
    shared = _keys({} if content is None else content, str(path))
    sections = {name: _keys(shared.pop(name) or {}, f"{path}, section '{name}'") for name in COMMANDS if name in shared}
    _refuse_unknown(shared, {key for config in COMMANDS.values() for key in config.model_fields}, str(path))
    for section, values in sections.items():
        _refuse_unknown(values, set(COMMANDS[section].model_fields), f"{path}, section '{section}'")
    values = {key: value for key, value in shared.items() if key in COMMANDS[command].model_fields}
    for section in ("save", "plan") if command == "plan" else (command,):
        _merge(values, sections.get(section, {}))
    if (shared or sections) and not values:
        meant = f" It is for: {', '.join(sections)}." if sections else ""
        console.warn(f"The preset '{name}' changes nothing for `{command}`.{meant}")
    return values


def _keys(content: Any, origin: str) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise ConfigError(f"{origin} must hold 'key: value' lines.")
    return {str(key): value for key, value in content.items()}


def _refuse_unknown(values: dict[str, Any], known: set[str], origin: str) -> None:
    for key in values:
        if key not in known:
            raise ConfigError(f"Unknown key '{key}' in {origin}.{suggestion(key, known | set(COMMANDS))}")
