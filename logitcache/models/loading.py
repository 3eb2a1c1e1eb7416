"""From a MODEL, as the user names it, to a network with its trained weights."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from torch import nn

from logitcache import console
from logitcache.errors import ConfigError, LogitcacheError, first_line, some
from logitcache.late import timm
from logitcache.models import weights
from logitcache.models.checkpoints import from_checkpoint, weights_file
from logitcache.models.checkpoints.weight_search import Search
from logitcache.models.formats import exported, factories, hugging_face, probe_folder, timm_models
from logitcache.models.formats.timm_models import create as create
from logitcache.models.model import Model, Teacher
from logitcache.models.narrowing import pruned
from logitcache.models.notes import NOTES, ModelNotes
from logitcache.models.output_kinds import SIGMOIDS
from logitcache.models.resizing import resized as resized

OPEN_CLIP = "open_clip_config.json"


def split_path(spec: str) -> tuple[str, Path | None]:
    """Returns the part of a MODEL before its path, and the path: a folder, or the file in ARCHITECTURE@FILE."""
    if spec.startswith("hf-hub:"):
        return spec, None
    folder = Path(os.path.expanduser(spec.removeprefix("local-dir:")))
    if spec.startswith("local-dir:") or any(os.path.isfile(folder / name) for name in ("config.json", OPEN_CLIP)):
        return "", folder
    if os.path.isfile(folder / "model" / "config.json"):  # a run's folder
        return "", folder / "model"
    if exported.is_exported(folder):
        return "", folder
    name, at, file = spec.partition("@")
    return (name + at, Path(os.path.expanduser(file))) if at else (spec, None)


def _open_clip(spec: str) -> ConfigError:
    return ConfigError(
        f"{spec} is in open_clip's format. Give the same model in transformers' format, such as "
        "hf-hub:google/siglip2-base-patch16-224; or for its image tower alone, timm's name for it."
    )


def short_name(spec: Any) -> str:
    """Returns a name for the model that suits a folder."""
    if not isinstance(spec, str | os.PathLike):
        return type(getattr(spec, "module", spec)).__name__
    prefix, path = split_path(os.fspath(spec))
    name = prefix.removesuffix("@") or "-".join(Path(os.path.abspath(path or ".")).parts[-2:])
    return "".join(c if c.isalnum() or c in "._-" else "-" for c in name)


def load(
    spec: Any, arguments: dict[str, Any] | None = None, *, pretrained: bool = True, fingerprint: str | None = None
) -> Model:
    """Loads a MODEL with its trained weights. Only a bare timm name can get fresh ones, without `pretrained`.

    A file that holds several models gives the one whose weights have this `fingerprint`, if there is one.
    """
    arguments = dict(arguments or {})
    if isinstance(spec, Teacher | nn.Module):
        _takes_no_arguments(short_name(spec), arguments)
        return factories.as_model(spec, short_name(spec))
    if not isinstance(spec, str | os.PathLike):
        raise ConfigError(f"A model is a name, a folder, a Teacher or an nn.Module, not {spec!r}.")
    spec = os.fspath(spec)
    prefix, path = split_path(spec)
    name = prefix.removesuffix("@")
    if name.startswith("hf-hub:"):
        return _from_hub(name, arguments)
    if path is None and name.startswith("py:"):
        return factories.as_model(factories.call(name, arguments), spec)
    if path is None:
        module = create(timm_models.known(name), arguments, pretrained=pretrained)
        return replace(timm_models.as_model(module, spec, arguments), trained=pretrained)
    if not name and exported.is_exported(path):
        _takes_no_arguments(spec, arguments)
        return exported.read(path)
    if not name:
        return _from_folder(path, spec, arguments)
    architecture, _, choice = name.partition("#")
    source = from_checkpoint.Source(spec, architecture, path, choice or None, fingerprint)
    folder = path.parent if path.name in weights_file.NAMES_IN_A_FOLDER else path
    if not name.startswith("py:"):
        model = from_checkpoint.timm_architecture(source, arguments, _folder_config(folder))
    else:
        model = from_checkpoint.own_architecture(source, arguments, _folder_config(folder))
    clip = timm_models.clip_in(_folder_config(folder) or {}, spec) or model.clip
    return _with_notes(replace(model, clip=clip), folder)


def load_model(model: str | os.PathLike[str]) -> nn.Module:
    """Returns the network of a MODEL in eval mode, such as that of a pruned folder, which timm alone cannot build."""
    return load(model).module.eval()


def _takes_no_arguments(name: str, arguments: dict[str, Any]) -> None:
    if arguments:
        console.warn(f"{name} is already built, so it ignores the argument(s) {some(list(arguments))}.")


def _folder_config(path: Path) -> dict[str, Any] | None:
    """Returns the config of a model folder in timm's format, if `path` is one."""
    config = read_json(path / "config.json") if (path / "config.json").is_file() else {}
    return config if "pretrained_cfg" in config else None


def _with_notes(model: Model, folder: Path) -> Model:
    notes = read_notes(folder)
    if "learnt" in notes:
        notes["learnt"]["run"] = os.path.dirname(os.path.abspath(folder))
    return replace(model.read_as(SIGMOIDS) if notes.get("task") == SIGMOIDS.task else model, notes=notes)


def read_notes(folder: Path) -> ModelNotes:
    return cast(ModelNotes, read_json(folder / NOTES) if (folder / NOTES).is_file() else {})


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {path}: {error}.") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object.")
    return content


def _from_hub(spec: str, arguments: dict[str, Any]) -> Model:
    import huggingface_hub

    repository, revision = hugging_face.source_of(spec)

    def fetch(name: str) -> dict[str, Any]:
        try:
            return read_json(Path(huggingface_hub.hf_hub_download(repository, name, revision=revision)))
        except Exception as error:  # the hub client and the network each have their own
            raise LogitcacheError(
                f"Cannot get {name} of {spec}: {first_line(error)}. Check the name and the connection."
            ) from error

    try:
        config = fetch("config.json")
    except LogitcacheError as error:
        lacks_it = isinstance(error.__cause__, huggingface_hub.errors.RemoteEntryNotFoundError)
        if lacks_it and huggingface_hub.file_exists(repository, OPEN_CLIP, revision=revision):
            raise _open_clip(spec) from error
        raise
    if pruned.stated(config):  # timm cannot build it
        return _from_folder(Path(huggingface_hub.snapshot_download(repository, revision=revision)), spec, arguments)
    if "architecture" in config:
        module = create(spec, arguments, pretrained=True)
        model = timm_models.as_model(module, spec, (config.get("model_args") or {}) | arguments)
        return replace(model, clip=timm_models.clip_in(config, spec))
    _takes_no_arguments(spec, arguments)
    return hugging_face.load(repository, revision, spec)


def _from_folder(folder: Path, spec: str, arguments: dict[str, Any]) -> Model:
    if (folder / OPEN_CLIP).is_file() and not (folder / "config.json").is_file():
        raise _open_clip(spec)
    config = read_json(folder / "config.json")
    if "architecture" not in config and "model_type" in config:
        _takes_no_arguments(spec, arguments)
        return hugging_face.load(str(folder), None, spec)
    if config.get("architecture") == probe_folder.ARCHITECTURE:
        _takes_no_arguments(spec, arguments)
        model = timm_models.described(probe_folder.read(folder, spec, config["num_classes"]), spec, config)
        return _with_notes(model, folder)
    if not timm.is_model(str(config.get("architecture"))):
        raise ConfigError(
            f"{folder} holds a '{config.get('architecture')}', which timm does not know. "
            f"For your own architecture write py:module:factory@{folder}."
        )
    arguments = pruned.stated(config) | arguments
    # Built empty and then loaded here: timm would quietly drop a head that does not fit.
    module = create(f"local-dir:{folder}", arguments)
    found = Search(weights_file.read(folder), module, [], None).run(config["architecture"], None)
    weights.load_strictly(module, found.state, str(folder))
    model = timm_models.as_model(module, spec, (config.get("model_args") or {}) | arguments)
    return _with_notes(replace(model, clip=timm_models.clip_in(config, spec)), folder)
