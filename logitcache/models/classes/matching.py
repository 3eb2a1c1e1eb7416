"""Matches the data's class names to a model's outputs."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from logitcache import console
from logitcache.data.class_names import canonical, natural_order
from logitcache.errors import ConfigError, some
from logitcache.models.classes import class_map, imagenet
from logitcache.models.output_kinds import SOFTMAX, ClassScores

_TITLE = re.compile(
    r"class|label|name|categor|teacher|their|source|model|output|target|imagenet|synset|wnid|index|\b(id|to)\b", re.I
)


@dataclass(frozen=True)
class Outputs:
    """A model's classes."""

    model: str
    count: int
    names: list[str] | None
    order: list[str] | None = None  # the data's class for each output, where names do not match and labels have told
    binary: bool = False  # the two outputs are the no and the yes of one logit

    def named(self) -> list[str]:
        return self.names or [str(number) for number in range(self.count)]


@dataclass(frozen=True)
class ClassPlan:
    classes: list[str]
    source: str  # "data" or "teacher"
    aliases: dict[str, int]
    absent: list[int]
    projections: list[list[int] | None]  # per teacher, as in the manifest
    output: ClassScores = SOFTMAX


class _Finder:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._exact = {canonical(name): output for output, name in enumerate(names)}
        self._loose: dict[str, set[int]] = defaultdict(set)

    def find(self, name: str) -> int | None:
        """Returns the output with this name, or else with a spelling that only one class has."""
        if canonical(name) in self._exact:
            return self._exact[canonical(name)]
        if not self._loose:
            for output, known in enumerate(self._names):
                for lemma in imagenet.lemmas(known):
                    self._loose[lemma].add(output)
        matches = self._loose.get(imagenet.loose(canonical(name)), set())
        return next(iter(matches)) if len(matches) == 1 else None


def match(
    names: Sequence[str], outputs: Outputs, map_file: Path | None = None, *, guess: str = "bold"
) -> dict[str, list[int]]:
    """Returns the outputs that stand for each name: none for a class that the model lacks.

    Unresolved names are left out. `guess` says when order or numbers may stand in for names: "bold" if no resolved
    name disagrees, which suits a teacher whose accuracy will be tested; "careful" if no name resolves; or "never".
    """
    mapping = class_map.read(map_file, names, outputs.count) if map_file else class_map.ClassMap()
    known = mapping.names or outputs.names
    finder = _Finder(known or [])
    listed = defaultdict(list)  # a list of names may give several outputs the same one
    for position, name in enumerate(mapping.names or []):
        listed[canonical(name)].append(position)
    # Numbers are output numbers, unless the model's own names are numbers.
    numbered = not known or not any(canonical(name).isdecimal() for name in known)

    def number(name: str) -> int | None:
        text = canonical(name)
        return int(text) if text.isdecimal() and len(text) < 10 and int(text) < outputs.count else None

    found: dict[str, list[int]] = {}
    for name in names:
        if (cells := mapping.targets.get(canonical(name))) is not None:
            wanted = {cell: finder.find(cell) for cell in cells if cell not in class_map.LACKING}
            wanted = {cell: number(cell) if output is None else output for cell, output in wanted.items()}
            if unknown := [cell for cell, output in wanted.items() if output is None]:
                raise ConfigError(
                    f"{map_file} maps '{name}' to '{unknown[0]}', which is no single class of {outputs.model}."
                )
            found[name] = sorted({output for output in wanted.values() if output is not None})
        elif canonical(name) in listed:
            found[name] = listed[canonical(name)]
        elif (output := finder.find(name)) is not None:
            found[name] = [output]
    rest = [name for name in names if name not in found]
    if outputs.binary and len(names) == 2 and list(found.values()) in ([[0]], [[1]]):
        ((taken,),) = found.values()
        return found | {rest[0]: [1 - taken]}
    if not rest or guess == "never":
        return found
    output_of = {canonical(name): output for output, name in enumerate(outputs.order or names)}
    # Where the model has other names, only labels can tell that they are the same classes.
    if (
        (outputs.order or not known)
        and len(output_of) == outputs.count
        and output_of.keys() >= {*map(canonical, names)}
    ):
        in_order = {name: [output_of[canonical(name)]] for name in names}
        if not found or (guess == "bold" and all(found[name] == in_order[name] for name in found)):
            return in_order
    if numbered and not found and all(number(name) is not None for name in names):
        return {name: [int(canonical(name))] for name in names}
    if len(found) > len(rest) and all(map(imagenet.is_wordnet_id, names)):
        return found | {name: [] for name in rest}
    return found


def plan(
    data_classes: list[str], teachers: Sequence[Outputs], source: str, map_file: Path | None, saved: Sequence[str] = ()
) -> ClassPlan:
    """`saved` are the classes of a cache that exists."""
    if not all(teacher.count for teacher in teachers):  # headless: the classes are for labels only
        if map_file:
            console.warn(f"The teacher has no classes, so {map_file} is not used.")
        return ClassPlan(data_classes, "data", {}, [], [None] * len(teachers))
    if map_file and not data_classes:
        if source != "data":
            raise ConfigError(f"{map_file} would not be used: the images have no labels. Drop --classes teacher.")
        data_classes = _classes_in(map_file, teachers[0], saved)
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


def _classes_in(map_file: Path, teacher: Outputs, saved: Sequence[str]) -> list[str]:
    """Returns the classes that a class map defines, for images that have no labels to name any."""
    rows = [row for row in class_map.rows_of(map_file) if not row[0].startswith("#")]
    pairs = [row for row in rows if len(row) > 1]
    if not pairs:  # a name for each output
        return natural_order(class_map.read(map_file, [], teacher.count).names or [])
    if not saved and (halves := [row for row in rows[rows.index(pairs[0]) :] if len(row) < 2 or not row[0]]):
        raise ConfigError(
            f"The row '{','.join(halves[0])}' of {map_file} is not 'class,teacher's class'. Complete it, or remove it."
        )
    finder = _Finder(teacher.names or [])
    cells = [cell for cell in pairs[0][1:] if cell]
    names_none = not any(
        cell in class_map.LACKING or cell.isdecimal() or finder.find(cell) is not None for cell in cells
    )
    if names_none and not class_map.is_yaml(map_file):
        if not (any(map(_TITLE.search, cells)) or (saved and pairs[0][0] not in saved)):
            raise ConfigError(
                f"The row '{','.join(pairs[0])}' of {map_file} names no class of {teacher.model}. Correct it; or if it "
                "is a header, remove it."
            )
        pairs = pairs[1:]
    names = natural_order(row[0] for row in pairs)
    if len(names) < 2:
        raise ConfigError(f"{map_file} must give two classes or more, each in a row of 'class,teacher's class'.")
    console.say(f"The classes come from {map_file}: {some(names)}.")
    return names


def _projection(classes: list[str], teacher: Outputs, map_file: Path | None) -> list[int]:
    found = match(classes, teacher, map_file)
    if unresolved := [name for name in classes if name not in found]:
        raise ConfigError(
            f"{len(unresolved):,} of the {len(classes):,} classes ({some(unresolved)}) are not among the "
            f"{teacher.count:,} of {teacher.model} ({some(teacher.named(), 3)}). The ways out: make a teacher for your "
            "classes with `logitcache train`; map the names with --class-map FILE; or keep the teacher's "
            "classes with --classes teacher."
        )
    projection = [-1] * teacher.count
    for label, name in enumerate(classes):
        for output in found[name]:
            if projection[output] >= 0:
                raise ConfigError(
                    f"'{classes[projection[output]]}' and '{name}' both stand for the teacher's class "
                    f"'{teacher.named()[output]}'. Merge them, or tell them apart with --class-map FILE."
                )
            projection[output] = label
    return projection


def refuse_misspelt(names: Sequence[str], outputs: Outputs, index: dict[str, int]) -> None:
    """A score without a class that the model does know, such as `foxes` for its `fox`, would pass for the whole."""

    def stems(name: str) -> set[str]:
        letters = re.sub(r"[\W_]", "", name.casefold())
        return {letters, letters.removesuffix("s"), letters.removesuffix("es"), re.sub("ies$", "y", letters)} - {""}

    if not (strangers := [name for name in names if canonical(name) not in index]):
        return
    used = set(index.values())
    idle = {stem: name for n, name in enumerate(outputs.names or ()) if n not in used for stem in stems(name)}
    for name in strangers:
        if alike := stems(name) & idle.keys():
            meant = idle[min(alike)]
            raise ConfigError(
                f"{outputs.model} has no class '{name}', but has '{meant}'. Rename it, or give a --class-map with the "
                f"row '{name},{meant}'. The row '{name},-' leaves those images out."
            )


def label_index(
    names: Sequence[str], outputs: Outputs, map_file: Path | None = None, aliases: dict[str, int] | None = None
) -> dict[str, int]:
    """Returns each canonical name's one output, where it has one. `aliases` were settled earlier and come first."""
    known = {} if map_file else aliases or {}
    index = {canonical(name): known[canonical(name)] for name in names if canonical(name) in known}
    if len(index) < len(names):
        rest = [name for name in names if canonical(name) not in index]
        found = match(rest, outputs, map_file, guess="never" if index else "careful")
        index = {canonical(name): matches[0] for name, matches in found.items() if len(matches) == 1} | index
    return index
