"""Tells the splits of a data set by their names. The words are those that Hugging Face `datasets` knows."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection

from logitcache.errors import ConfigError, some

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"
TRAINVAL = "trainval"  # for training, unless there is a training split too
LEFT_OUT = "left out"
HELD_OUT = (VALIDATION, TEST)

_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev", "validate"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), TEST),
    "trainval": TRAINVAL,
}
_FILLERS = ("images", "image", "imgs", "img", "dataset", "data", "set", "split", "list", "files", "labels", "partial")
_SPLIT_WORD = re.compile(f"({'|'.join(_WORDS)})(?:{'|'.join(_FILLERS)})?")
_SIDE_FOLDER = re.compile(
    r"(.*[-_ ])?(masks?|annotations?|segmentation\w{0,40}|trimaps?|labels|gt|ground.?truth|thumb(nail)?s|previews?"
    r"|assets|docs?|figures?|figs|examples?|samples?|static)",
    re.IGNORECASE,
)


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+|\d+", spaced.lower())


@functools.lru_cache(4096)
def _parse(name: str) -> tuple[str | None, tuple[str, ...]]:
    """The split that a name speaks of, and its other words. Shard numbers, and what follows them, do not count."""
    found = set()
    rest = []
    for word in _words(name):
        if match := _SPLIT_WORD.fullmatch(word):
            found.add(_WORDS[match[1]])
        elif found and word.isdigit():
            break
        elif word not in _FILLERS:
            rest.append(word)
    if found == {TRAIN, VALIDATION}:
        return TRAINVAL, tuple(rest)
    return found.pop() if len(found) == 1 else None, tuple(rest)


def split_of(name: str) -> str | None:
    """The split that a word in the name stands for, as in seg_train, TestImages or val2017."""
    return _parse(name)[0]


def plain_split(name: str) -> str | None:
    """The same, for a name that says nothing else."""
    split, rest = _parse(name)
    return None if rest else split


def mentions_split(name: str) -> bool:
    return any(word in ("split", "splits", "partition") or _SPLIT_WORD.fullmatch(word) for word in _words(name))


def without_split(name: str) -> str:
    return "_".join(word for word in _words(name) if word not in _WORDS)


def among(names: Collection[str], where: str, *, never_classes: bool = False) -> dict[str, str]:
    """The split of each sibling that is one; nothing if they are not splits.

    Splits differ in that one word only, so bullet_train and blood_test are classes. So is a lone `train` among other
    names: the vehicle. Neither holds for names that are `never_classes`.
    """
    groups: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        split, rest = _parse(name)
        if split:
            groups[rest][name] = split
    whole = [group for group in groups.values() if _is_whole(group)]
    if len(whole) > 1:
        raise several_configurations(where, [min(group, key=lambda name: group[name] != TRAIN) for group in whole])
    named = {name: split for group in groups.values() for name, split in group.items()}
    if whole:
        found = whole[0]
    elif never_classes or (len(groups) == 1 and len(named) == len(names)):
        found = named
    else:
        return {}
    kinds = set(found.values())
    if len(kinds) == 1 and kinds <= set(HELD_OUT):
        # A lone test split is all the data; beside unnamed shards, those are for training.
        return {} if len(found) == len(names) else dict.fromkeys(names, TRAIN) | found
    if TRAIN in kinds:
        return {name: split for name, split in found.items() if split != TRAINVAL}
    return {name: TRAIN if split == TRAINVAL else split for name, split in found.items()}


def _is_whole(group: dict[str, str]) -> bool:
    kinds = set(group.values())
    return bool(kinds & {TRAIN, TRAINVAL} and kinds & set(HELD_OUT))


def several_configurations(where: str, names: Collection[str], more: str = "") -> ConfigError:
    return ConfigError(
        f"{where} holds several data sets, or several configurations of one: {some(sorted(names), 8)}. "
        f"Give the one that you mean as the data.{more}"
    )


def is_side_folder(name: str) -> bool:
    """Whether pictures in a folder of this name usually accompany a data set, as masks and figures do."""
    return bool(_SIDE_FOLDER.fullmatch(name))
