"""What a text-image model is told about the classes: their names, descriptions, templates and shares."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ConfigDict

from logitcache.config import name_lists
from logitcache.config.fields import Stored, since_format_2
from logitcache.config.teacher import PromptConfig
from logitcache.errors import ConfigError, some, suggestion

TEMPLATES = ("a photo of a {}.", "{}")
_NEGATIONS, _FILLERS = {"not", "no", "non", "without", "except"}, {"a", "an", "the", "any", "with", "of", "in", "on"}
_SAYINGS = re.compile(r"\b(do|me)[ -]not\b", re.I)  # as in "do not enter" and "forget-me-not"


class Prompts(Stored):
    """Part of a zero-shot teacher's identity."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    names: list[str]
    descriptions: list[list[str]]  # for each name, what goes into the templates
    templates: list[str]
    shares: list[float] | None  # for each name; they add up to 1
    has_catch_all: bool = since_format_2(False)  # the last class, which needs no description

    @property
    def other(self) -> str | None:
        return self.names[-1] if self.has_catch_all else None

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
        if self.other != now.other:
            return f"the catch-all class was {self.other}, and is now {now.other}"
        key = "templates" if self.templates != now.templates else "shares"
        return f"the {key} were {getattr(self, key)}, and are now {getattr(now, key)}"


def prompts_of(config: PromptConfig, saved: Prompts | None = None) -> Prompts | None:
    """What the settings give, with the saved prompts for the keys that they leave out."""
    shares: Any = config.class_shares
    other = config.other or (saved.other if saved and "other" not in config.model_fields_set else None)
    if config.class_names is not None:
        names, descriptions = _classes(config.class_names, other)
    elif saved:
        real = len(saved.names) - (saved.other not in (None, other))
        names, descriptions = _classes(dict(zip(saved.names[:real], saved.descriptions)), other)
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
        has_catch_all=bool(other),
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


def _classes(given: Any, other: str | None) -> tuple[list[str], list[list[str]]]:
    origin = "--class-names"
    if isinstance(given, str | os.PathLike):
        path = Path(os.path.expanduser(given))
        if os.path.exists(path):
            origin, given = str(path), name_lists.read(path)
        elif isinstance(given, str) and "," in given:
            given = given.strip().removesuffix(",").split(",")
        else:
            raise ConfigError(f"There is no file {path}. --class-names takes a file, or two names or more as a,b,c.")
    described = described_classes(given, origin)
    names = list(described)
    descriptions = [own or [name.replace("_", " ")] * (name != other) for name, own in described.items()]
    if other:
        place = names.index(other) if other in names else len(names)
        names[place : place + 1], catch_all = [], descriptions.pop(place) if place < len(descriptions) else []
        names, descriptions = [*names, _text(other, "--other")], [*descriptions, catch_all]
    if len(names) < 2:
        raise ConfigError(f"{origin} must name two classes or more. It has {some(names) or 'none'}.")
    name_lists.refuse_repeats(names, origin)
    seen: dict[frozenset[str], str] = {}
    for name, own in zip(names, descriptions):
        if (other := seen.setdefault(frozenset(text.lower() for text in own), name)) != name:
            raise ConfigError(f"'{other}' and '{name}' in {origin} read the same to the model. Describe them apart.")
    return names, descriptions


def names_text(described: Mapping[str, list[str]]) -> str:
    """A file for --class-names."""
    return json.dumps({"names": described}, ensure_ascii=False, indent=1)


def described_classes(given: Any, origin: str) -> dict[str, list[str]]:
    """The descriptions that are given for each name."""
    given = name_lists.within(given, origin)
    if not isinstance(given, Mapping | list | tuple):
        raise ConfigError(f"{origin} must hold a list of names, or a mapping from each name to its descriptions.")
    pairs = given.items() if isinstance(given, Mapping) else [(name, None) for name in given]
    names, descriptions = [], []
    for name, described in pairs:
        names.append(_text(name, f"A class name in {origin}"))
        texts = described if isinstance(described, list | tuple) else [] if described in (None, "") else [described]
        descriptions.append([_text(text, f"A description of '{names[-1]}' in {origin}") for text in texts])
    name_lists.refuse_repeats(names, origin)
    return dict(zip(names, descriptions))


def _text(value: Any, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ConfigError(f"{what} is {value!r}, not text. Put it in quotes, and descriptions in a mapping by name.")
    # A byte order mark or a zero-width space would make two names that look the same differ.
    if not (text := " ".join(re.sub("[\ufeff\u200b]", "", str(value)).split())):
        raise ConfigError(f"{what} is empty.")
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise ConfigError(f"{what} holds a control character: {text!r}.")
    return text


def refuse_negations(prompts: Prompts) -> None:
    """These models read "not a hat" as much the same as "a hat"."""
    words = [
        [set(re.findall(r"\w+", re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", text).lower())) - _FILLERS for text in own]
        for own in prompts.descriptions
    ]
    affirmed = {frozenset(each) for own in words for each in own if not each & _NEGATIONS}
    for name, texts, own in zip(prompts.names, prompts.descriptions, words):
        for text, each in zip(texts, own):
            joined = {
                frozenset([word.removeprefix(no)])
                for word in each
                for no in ("non", "not")
                if len(each) == 1 and word.startswith(no)
            }
            denied = each - _NEGATIONS
            if (
                joined & affirmed
                or ("not" in each and not _SAYINGS.search(text))
                or (each & _NEGATIONS and any(denied <= other or other <= denied for other in affirmed))
            ):
                raise ConfigError(
                    f"The class '{name}' cannot work as the prompt '{text}': a text-image model takes it for what it "
                    f"denies. Describe what those images do show, in a YAML file with '{name}: [a shirt, a dress]'; "
                    "or label a few, and use `logitcache train -c probe` with no --class-names."
                )
