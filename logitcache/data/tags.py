"""Several labels for one image: how a cell writes them, and whether it is one name or several."""

import ast
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from logitcache.data.class_names import canonical, natural_order
from logitcache.errors import ConfigError

SEPARATORS = {"bar": "|", "semicolon": ";", "comma": ",", "space": " "}  # in the order in which they are tried
RARE = 0.05  # if a smaller share of the images has a second label, that may be a slip
ASK = "Say which with --set task=multilabel or task=single."
_NUMBERS = re.compile(r"\d+([ ;|]+\d+)+|\d+(, ?\d+){2,}")
# An unclosed quote matches too, without a group, so that the search never starts again inside it.
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*(')?|"(?:[^"\\]|\\.)*(")?""")


@dataclass(frozen=True)
class Tags:
    """All the classes that an image shows. With no names it is known to show none, unlike an unlabelled image."""

    names: tuple[str, ...]

    @classmethod
    def of(cls, names: Iterable[str]) -> Self:
        return cls(tuple(natural_order(names)))

    def __str__(self) -> str:
        return "|".join(self.names) or "[]"


Label = str | Tags | None


def names_of(label: Label) -> tuple[str, ...]:
    if isinstance(label, Tags):
        return label.names
    return () if label is None else (label,)


def classes_in(labels: Iterable[Label]) -> set[str]:
    return {name for label in set(labels) for name in names_of(label)}


def same(first: Label, second: Label) -> bool:
    return first == second or set(map(canonical, names_of(first))) == set(map(canonical, names_of(second)))


def united(first: Label, second: Label) -> Label:
    """The label of an image that has two rows."""
    if first is None or second is None or first == second:
        return first or second
    return Tags.of([*names_of(first), *names_of(second)])


class SeveralLabels(ConfigError):
    """The data is plainly multi-label. Unless `task` says otherwise, it is then listed again as such."""

    def __init__(self, finding: str, separator: str | None = None) -> None:
        super().__init__(f"{finding} That is multi-label data: --set task=multilabel, or keep one label for each.")
        self.separator = separator


def second_labels(finding: str, images: int, total: int, separator: str | None) -> ConfigError:
    """The error for repeated rows or several-hot columns, which `images` of `total` have."""
    if images >= RARE * total:
        return SeveralLabels(finding, separator)
    return ConfigError(
        f"{finding} Only {images:,} of {total:,} images have several labels. If that is a slip, keep one label for "
        "each. If not, --set task=multilabel."
    )


class Split(NamedTuple):
    """A way to read a column's cells as several tags."""

    separator: str  # a key of SEPARATORS
    example: str
    certain: bool


def is_list(cell: str) -> bool:
    """Whether the cell is a list as Python, JSON or numpy prints it."""
    return cell.startswith("[") and cell.endswith("]")


def cell_writer(classes: Iterable[str]) -> Callable[[Sequence[str]], str]:
    """Writes some of these classes so that they read back: as a JSON list, if a name might be taken for several."""
    if any(re.search(r"[|;,\s\[]", name) for name in classes):
        return lambda names: json.dumps(list(names), ensure_ascii=False)
    return lambda names: str(Tags(tuple(names)))


def parse_list(cell: str) -> list[str]:
    inner = cell[1:-1].strip()
    quoted = [match[0] for match in _QUOTED.finditer(inner) if match.lastindex]
    if inner[:1] in ("'", '"') and quoted:
        try:
            # JSON writes a character such as an emoji as two surrogates.
            texts = [ast.literal_eval(text.replace("\\/", "/")) for text in quoted]
            return [text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass") for text in texts]
        except (SyntaxError, ValueError) as error:
            raise ConfigError(f"The list {cell} cannot be read: {error}.") from error
    return split(inner, "comma" if "," in inner else "space")


def split(cell: str, separator: str) -> list[str]:
    if separator == "none":
        return [cell]
    parts = cell.split() if separator == "space" else cell.split(SEPARATORS[separator])
    return [part.strip() for part in parts if part.strip()]


def find_split(cells: Collection[str], title: str) -> Split | None:
    """None if the distinct `cells` are names, such as "sea lion" or "tench, Tinca tinca". `title` is their column's."""
    for separator in SEPARATORS:
        parts = {cell: split(cell, separator) for cell in cells}
        compounds = [cell for cell in cells if len(parts[cell]) > 1]
        if not compounds:
            continue
        if numbers := [cell for cell in compounds if _NUMBERS.fullmatch(cell)]:
            return Split(separator, numbers[0], certain=True)
        uses = Counter(part for cell in cells for part in set(parts[cell]))
        shared = sum(count > 1 for count in uses.values()) / len(uses)
        of_labels = [cell for cell in compounds if all(part in parts for part in parts[cell])]
        mostly_of_labels = 2 * len(of_labels) >= len(compounds)
        if separator == "space":  # "hot dog" may stand beside "hot" and "dog", and "red fox" beside "grey fox"
            recombined = len(uses) < len(cells)
            possible = mostly_of_labels or recombined or (shared and title == "tags")
            possible = possible or (title == "labels" and len(uses) == len(cells))
            certain = title == "tags" or (title == "labels" and recombined) or (mostly_of_labels and len(of_labels) > 2)
        else:  # a few of ImageNet's lists of synonyms share a word
            possible = mostly_of_labels or title == "tags" or shared > (0.15 if separator == "comma" else 0)
            certain = mostly_of_labels or title == "tags" or not _is_tree(parts.values())
        if separator in ("comma", "space") and title != "tags":
            # Some images have one tag only. Of "ace of spades" or "Tomato, healthy", no part stands alone.
            certain = certain and any(part in parts for cell in compounds for part in parts[cell])
        if possible:
            return Split(separator, (of_labels or compounds)[0], certain)
    return None


def _is_tree(paths: Iterable[list[str]]) -> bool:
    """Whether each part is always found beside the same ones on one side, as in animal|cat or in "Lyon, France"."""
    paths = list(paths)
    for ordered in (paths, [path[::-1] for path in paths]):
        parents = {pair for path in ordered for pair in zip(path, [None, *path])}
        if len(parents) == len({part for part, _ in parents}):
            return True
    return False


def separator_by(known: Collection[str], cells: Collection[str]) -> str | None:
    """What parts the most cells into `known` classes, whose names are canonical. None if nothing does for any."""
    counts = {
        separator: sum(all(canonical(part) in known for part in split(cell, separator)) for cell in cells)
        for separator in (("none", *SEPARATORS) if known else ())
    }
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def separator_for(cells: Collection[str], title: str, repeated: bool) -> str:
    """What parts the cells of data that is known to be multi-label. Where rows are `repeated`, they need no parting."""
    found = find_split(cells, title)
    if repeated:
        return found.separator if found and found.certain else "none"
    if found:
        return found.separator
    for separator, character in SEPARATORS.items():
        parts = [part for cell in cells for part in split(cell, separator)]
        if len(parts) > len(cells) and (character != " " or len(set(parts)) < len(parts)):
            return separator
    return "none"
