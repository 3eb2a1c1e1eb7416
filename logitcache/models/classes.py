"""Matches the data's class names to a model's outputs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from logitcache import console
from logitcache.data.names import canonical
from logitcache.errors import ConfigError, some
from logitcache.models import class_map, imagenet


@dataclass(frozen=True)
class Outputs:
    """A model's classes."""

    model: str
    count: int
    names: list[str] | None

    def named(self) -> list[str]:
        return self.names or [str(number) for number in range(self.count)]


@dataclass(frozen=True)
class ClassPlan:
    classes: list[str]
    source: str  # "data" or "teacher"
    aliases: dict[str, int]
    absent: list[int]
    projections: list[list[int] | None]  # per teacher, as in the manifest


class _Finder:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._exact = {canonical(name): place for place, name in enumerate(names)}
        self._loose: dict[str, set[int]] = defaultdict(set)

    def find(self, name: str) -> int | None:
        """By exact name, else by a spelling that only one class has."""
        if canonical(name) in self._exact:
            return self._exact[canonical(name)]
        if not self._loose:
            for place, known in enumerate(self._names):
                for lemma in imagenet.lemmas(known):
                    self._loose[lemma].add(place)
        places = self._loose.get(imagenet.loose(canonical(name)), set())
        return next(iter(places)) if len(places) == 1 else None


def match(
    names: Sequence[str], outputs: Outputs, map_file: Path | None = None, *, guess: str = "bold"
) -> dict[str, list[int]]:
    """The outputs that stand for each name: none for a class that the model lacks. Unresolved names are left out.

    `guess` says when order or numbers may stand in for names: "bold" if no resolved name disagrees, which suits a
    teacher whose accuracy will be tested; "careful" if no name resolves; or "never".
    """
    mapping = class_map.read(map_file, names, outputs.count) if map_file else class_map.ClassMap()
    known = mapping.names or outputs.names
    finder = _Finder(known or [])
    # Numbers are output numbers, unless the model's own names are numbers.
    numbered = not known or not any(canonical(name).isdecimal() for name in known)

    def number(name: str) -> int | None:
        text = canonical(name)
        return int(text) if text.isdecimal() and len(text) < 10 and int(text) < outputs.count else None

    found: dict[str, list[int]] = {}
    for name in names:
        if (cells := mapping.targets.get(canonical(name))) is not None:
            wanted = {cell: finder.find(cell) for cell in cells if cell not in class_map.LACKING}
            wanted = {cell: number(cell) if place is None else place for cell, place in wanted.items()}
            if unknown := [cell for cell, place in wanted.items() if place is None]:
                raise ConfigError(
                    f"{map_file} maps '{name}' to '{unknown[0]}', which is no single class of {outputs.model}."
                )
            found[name] = sorted({place for place in wanted.values() if place is not None})
        elif (place := finder.find(name)) is not None:
            found[name] = [place]
    rest = [name for name in names if name not in found]
    if not rest or guess == "never":
        return found
    agreeing = all(found.get(name, [n]) == [n] for n, name in enumerate(names)) if guess == "bold" else not found
    if len(names) == outputs.count and agreeing:
        if known and not all(canonical(name) == str(n) for n, name in enumerate(names)):
            console.warn(f"The names {some(rest, 3)} are not those of {outputs.model}. Taking the classes in order.")
        return {name: [n] for n, name in enumerate(names)}
    if numbered and not found and all(number(name) is not None for name in names):
        return {name: [int(canonical(name))] for name in names}
    if len(found) > len(rest) and all(map(imagenet.is_wordnet_id, names)):
        return found | {name: [] for name in rest}
    return found


def plan(data_classes: list[str], teachers: Sequence[Outputs], source: str, map_file: Path | None) -> ClassPlan:
    if not all(teacher.count for teacher in teachers):  # headless: the classes are for labels only
        return ClassPlan(data_classes, "data", {}, [], [None] * len(teachers))
    if source == "data" and data_classes:
        if len(data_classes) < 2:
            raise ConfigError(
                f"The data has one class only, '{data_classes[0]}'. Pass the folder as --unlabelled, "
                "or add --classes teacher."
            )
        classes, aliases = data_classes, {}
        projections = [_projection(classes, teacher, map_file) for teacher in teachers]
    else:
        source, classes = "teacher", teachers[0].named()
        aliases = label_index(data_classes, teachers[0], map_file)
        projections = [list(range(len(classes))), *(_projection(classes, other, None) for other in teachers[1:])]
    absent = sorted(set(range(len(classes))).difference(*projections))
    if absent:
        console.warn(f"The teacher lacks {some([classes[n] for n in absent])}, which will get probability 0.")
    if len(classes) - len(absent) < 2:
        raise ConfigError("The teacher knows fewer than two of the classes, so it has nothing to teach.")
    identity = list(range(len(classes)))
    return ClassPlan(classes, source, aliases, absent, [None if p == identity else p for p in projections])


def _projection(classes: list[str], teacher: Outputs, map_file: Path | None) -> list[int]:
    found = match(classes, teacher, map_file)
    if unresolved := [name for name in classes if name not in found]:
        raise ConfigError(
            f"{len(unresolved):,} of the {len(classes):,} classes ({some(unresolved)}) are not among the "
            f"{teacher.count:,} of {teacher.model} ({some(teacher.named(), 3)}). The ways out: make a teacher for your "
            "classes with `logitcache train --pretrained`; map the names with --class-map FILE; or keep the teacher's "
            "classes with --classes teacher."
        )
    projection = [-1] * teacher.count
    for place, name in enumerate(classes):
        for output in found[name]:
            if projection[output] >= 0:
                raise ConfigError(
                    f"'{classes[projection[output]]}' and '{name}' both stand for the teacher's class "
                    f"'{teacher.named()[output]}'. Merge them, or tell them apart with --class-map FILE."
                )
            projection[output] = place
    return projection


def label_index(
    names: Sequence[str], outputs: Outputs, map_file: Path | None = None, aliases: dict[str, int] | None = None
) -> dict[str, int]:
    """Each canonical name's one output, where it has one. `aliases` were settled earlier and come first."""
    known = {} if map_file else aliases or {}
    index = {canonical(name): known[canonical(name)] for name in names if canonical(name) in known}
    if len(index) < len(names):
        rest = [name for name in names if canonical(name) not in index]
        found = match(rest, outputs, map_file, guess="never" if index else "careful")
        index = {canonical(name): places[0] for name, places in found.items() if len(places) == 1} | index
    return index
