"""What a text-image model is told about the classes: their names, descriptions, templates and shares."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from logitcache.config.teacher import PromptConfig
from logitcache.errors import ConfigError, some, suggestion
from logitcache.text import MAX_YAML_BYTES, parse_yaml, read_rows, read_text

TEMPLATES = ("a photo of a {}.", "{}")
_TITLES = r"(class|label|category)[ _]?names?|names?|class(es)?|labels?|categor(y|ies)"  # of a column


class Prompts(BaseModel):
    """Part of a zero-shot teacher's identity."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    names: list[str]
    descriptions: list[list[str]]  # for each name, what goes into the templates
    templates: list[str]
    shares: list[float] | None  # for each name; they add up to 1

    def texts(self) -> list[list[str]]:
        """The sentences that stand for each class."""
        return [
            [template.replace("{}", description) for description in own for template in self.templates]
            for own in self.descriptions
        ]

    def difference(self, now: "Prompts") -> str:
        """The first thing that differs, for a message."""
        if self.names != now.names:
            changes = [f"without {name}" for name in self.names if name not in now.names]
            changes += [f"with {name}" for name in now.names if name not in self.names]
            return f"the class names are now {some(changes) or 'in another order'}"
        for name, old, new in zip(self.names, self.descriptions, now.descriptions):
            if old != new:
                return f"'{name}' was described as {old}, and is now {new}"
        key = "templates" if self.templates != now.templates else "shares"
        return f"the {key} were {getattr(self, key)}, and are now {getattr(now, key)}"


def prompts_of(config: PromptConfig, saved: Prompts | None = None) -> Prompts | None:
    """What the settings give, with the saved prompts for the keys that they leave out."""
    shares: Any = config.class_shares
    if config.class_names is not None:
        names, descriptions = _classes(config.class_names)
    elif saved:
        names, descriptions = saved.names, saved.descriptions
    elif config.templates or shares:
        raise ConfigError(f"{'templates' if config.templates else 'class_shares'} needs --class-names.")
    else:
        return None
    keeps_shares = saved and saved.names == names and "class_shares" not in config.model_fields_set
    return Prompts(
        names=names,
        descriptions=descriptions,
        templates=list(config.templates or (saved.templates if saved else TEMPLATES)),
        shares=saved.shares if saved and keeps_shares else _shares(shares, names),
    )


def _shares(given: Any, names: list[str]) -> list[float] | None:
    if given is None:
        return None
    by_name = dict.fromkeys(names, 1.0) if given == "equal" else {str(name): share for name, share in given.items()}
    if strangers := [name for name in by_name if name not in names]:
        raise ConfigError(f"class_shares names '{strangers[0]}', which is no class.{suggestion(strangers[0], names)}")
    if lacking := [name for name in names if name not in by_name]:
        raise ConfigError(f"class_shares lacks {some(lacking)}. Give a share or a count for every class.")
    return [round(by_name[name] / sum(by_name.values()), 12) for name in names]


def _classes(given: Any) -> tuple[list[str], list[list[str]]]:
    origin = "--class-names"
    if isinstance(given, str | os.PathLike):
        path = Path(os.path.expanduser(given))
        if os.path.exists(path):
            origin, given = str(path), _read(path)
        elif isinstance(given, str) and "," in given:
            given = given.strip().removesuffix(",").split(",")
        else:
            raise ConfigError(f"There is no file {path}. --class-names takes a file, or two names or more as a,b,c.")
    if not isinstance(given, Mapping | list | tuple):
        raise ConfigError(f"{origin} must hold a list of names, or a mapping from each name to its descriptions.")
    pairs = given.items() if isinstance(given, Mapping) else [(name, None) for name in given]
    names, descriptions = [], []
    for name, described in pairs:
        names.append(_text(name, f"A class name in {origin}"))
        texts = described if isinstance(described, list | tuple) else [] if described in (None, "") else [described]
        own = [_text(text, f"A description of '{names[-1]}' in {origin}") for text in texts]
        descriptions.append(own or [names[-1].replace("_", " ")])
    if len(names) < 2:
        raise ConfigError(f"{origin} must name two classes or more. It has {some(names) or 'none'}.")
    _refuse_repeats(names, origin)
    seen: dict[frozenset[str], str] = {}
    for name, own in zip(names, descriptions):
        if (other := seen.setdefault(frozenset(text.lower() for text in own), name)) != name:
            raise ConfigError(f"'{other}' and '{name}' in {origin} read the same to the model. Describe them apart.")
    return names, descriptions


def _text(value: Any, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ConfigError(f"{what} is {value!r}, not text. Put it in quotes, and descriptions in a mapping by name.")
    # A byte order mark or a zero-width space would make two names that look the same differ.
    if not (text := " ".join(re.sub("[\ufeff\u200b]", "", str(value)).split())):
        raise ConfigError(f"{what} is empty.")
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise ConfigError(f"{what} holds a control character: {text!r}.")
    return text


def _refuse_repeats(names: Iterable[str], origin: object) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ConfigError(f"{origin} names the class '{name}' twice.")
        seen.add(name)


def _read(path: Path) -> Any:
    text, suffix = read_text(path, MAX_YAML_BYTES), path.suffix.lower()
    if suffix == ".json":
        return _parse_json(text, path)
    lines = [line for line in map(str.strip, text.split("\n")) if line and not re.match(r"#(\s|$)", line)]
    structured = bool(lines) and (lines[0][0] in "[{" or all(re.search(r"^-\s|^---$|:(\s|$)", line) for line in lines))
    if suffix in (".yaml", ".yml") or structured:
        return parse_yaml(text, str(path))
    if len(lines) == 1:  # no file of one class is valid, so this is a,b,c
        return lines[0].removesuffix(",").split(",")
    rows = [cells for _, cells in read_rows(path)] if suffix in (".csv", ".tsv") else [n.split("\t") for n in lines]
    if any(len(cells) > 1 for cells in rows):
        raise ConfigError(f"{path} has several columns. Give one name per line, or YAML with 'name: description'.")
    if rows and (re.fullmatch(_TITLES, rows[0][0], re.IGNORECASE) or rows[0][0].startswith("```")):
        raise ConfigError(
            f"{path} starts with '{rows[0][0]}', which looks like no class. Remove it, or use a YAML list."
        )
    return [cells[0] for cells in rows]


def _parse_json(text: str, path: Path) -> Any:
    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _refuse_repeats((name for name, _ in pairs), path)
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=mapping)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from error
