"""Reads splits and classes from the names of folders, on disk or in an archive."""

import re
from collections import defaultdict
from collections.abc import Collection

from logitcache.data import splits
from logitcache.data.class_names import canonical
from logitcache.errors import ConfigError, some

Trail = tuple[str, ...]  # the names from the top down to a folder
Counts = dict[Trail, int]  # how many images lie directly in each folder
Division = dict[Trail, tuple[str, Trail]]  # each folder's split, and what its trail still says about the class

_IMAGE_FOLDER = re.compile(r"(jpe?g|png|raw|all)?[-_ ]?(images?|imgs?|jpe?g|png|data|dataset|files)?", re.IGNORECASE)
_NO_CLASS = re.compile(r"unknown|unlabell?ed", re.IGNORECASE)
_VERSION = re.compile(r"\d+ ?px|\d+x\d+|(v|version|fold|size)[-_ ]?\d+|original|augmented|resized", re.IGNORECASE)
_PART = re.compile(r"(.*[-_ ])?(images?|imgs?|part|batch|chunk|shard|folder)[-_ ]?\d+", re.IGNORECASE)
_FEW = 5
_FIGURE_FOLDERS = ("assets", "docs", "figs", "figures")
_IF_CLASSES = " If these are the classes, set label_column=folder."


def _children(counts: Counts) -> dict[str, Counts]:
    children: dict[str, Counts] = defaultdict(dict)
    for trail, count in counts.items():
        if trail:
            children[trail[0]][trail[1:]] = count
    return children


def _subfolders(counts: Collection[Trail]) -> set[str]:
    return {trail[0] for trail in counts if trail}


def _below(name: str, division: Division) -> Division:
    return {(name, *trail): value for trail, value in division.items()}


def divide(
    counts: Counts, where: str, *, files: bool = False, never_classes: bool = False, merge: bool = False
) -> Division:
    """Finds the splits at any depth. Folders that belong to none are left out; with no splits, all are.

    With `files`, the trails end in the names of archives, which may be `never_classes`. With `merge`, siblings that
    each hold splits belong together, and are not refused as configurations.
    """
    children = _children(counts)
    named = splits.among(children, where, never_classes=never_classes or _splits_by_shape(children))
    if named and not files and len(children) > len(named) + _FEW and not any(any(children[name]) for name in named):
        if not merge:
            raise ConfigError(
                f"{where} has the folders {some(list(named))}, which look like splits, among many that look like "
                f"classes. Move the splits to a folder of their own.{_IF_CLASSES}"
            )
        named = {}
    inner = {}
    if len(named) < 2:
        for name, child in children.items():
            if not any(child):
                continue
            if division := divide(child, f"{where}/{name}", files=files, never_classes=never_classes, merge=merge):
                inner[name] = division
    if named and not any(_is_paired(inner.get(name, {})) for name in named):
        return {(name, *trail): (split, trail) for name, split in named.items() for trail in children[name]}
    if len(inner) == 1:
        ((name, division),) = inner.items()
        holds_most = 2 * sum(children[name].values()) > sum(counts.values())
        is_data_set = len(children) == 1 or _is_paired(division) or _has_classes(division)
        if (files and not merge) or (holds_most and is_data_set):
            return _below(name, division)
        if not _is_paired(division):
            return {}
    if not inner:
        return {}
    if not merge and (files or any(map(_has_classes, inner.values()))):
        raise splits.several_configurations(where, children, "" if files else _IF_CLASSES)
    # The class comes first, as in cat/train and cat/test.
    result = {trail: (splits.TRAIN, trail) for trail in counts if not trail or trail[0] not in inner}
    for name, division in inner.items():
        result |= {(name, *trail): (split, (name, *rest)) for trail, (split, rest) in division.items()}
    return result


def _splits_by_shape(children: dict[str, Counts]) -> bool:
    """Whether a folder named for training holds class folders, where its siblings show that it is no class itself."""
    training = [name for name in children if splits.split_of(name) == splits.TRAIN]
    if len(training) != 1 or len(classes := _subfolders(children[training[0]])) < 2:
        return False
    others = [name for name in children if name != training[0]]
    if any(splits.split_of(name) and classes & _subfolders(children[name]) for name in others):
        return True
    return bool(splits.plain_split(training[0])) and all(
        _NO_CLASS.fullmatch(name)
        or splits.is_side_folder(name)
        or name.lower() in ("extra", "holdout", "pred", "predict")
        for name in others
    )


def _is_paired(division: Division) -> bool:
    return len({split for split, _ in division.values()}) > 1


def _has_classes(division: Division) -> bool:
    trails = [rest for _, rest in division.values()]
    return len({trail[-1] for trail in trails if trail and not splits.split_of(trail[-1])}) > 1


def classes(
    counts: Counts, where: str, known: Collection[str], *, lone_class: bool, certain: bool
) -> dict[Trail, str | None]:
    """Each folder's class: its name at the first level that has several. Stray folders are left out.

    `known` holds the canonical classes of the training split. With `lone_class`, the only folder may be a class.
    With `certain`, the user has said that the folders are classes.
    """
    children = _children(counts)
    main = list(children) if certain else _without_side_folders(children, known)
    if len(main) == 1 and canonical(main[0]) not in known:
        name = main[0]
        inside = children[name]
        loose = counts.get((), 0)
        no_class = _IMAGE_FOLDER.fullmatch(name) or _NO_CLASS.fullmatch(name) or splits.split_of(name)
        wraps = any(inside) and 2 * loose < sum(inside.values())
        if wraps and (len(children) == 1 or no_class or len(_subfolders(inside)) > 1):
            found = classes(inside, f"{where}/{name}", known, lone_class=lone_class, certain=certain)
            if lone_class and not no_class and not any(found.values()):  # such as cat/images
                found = dict.fromkeys(found, name)
            return {(name, *trail): label for trail, label in found.items()}
        if no_class or (len(children) == 1 and not lone_class and not loose):
            return {trail: None for trail in counts if trail[:1] in ((), (name,))}
    if not certain and _is_alphabet(children):
        return {trail: "/".join(trail[1:]) or None for trail in counts}
    if not certain and not known:
        _refuse_copies({name: children[name] for name in main}, where)
    kept = set(main)
    masks = set() if certain else {(name, side) for name in main for side in _side_folders(children[name])}
    return {
        trail: trail[0] if trail else None
        for trail in counts
        if not trail or (trail[0] in kept and trail[:2] not in masks)
    }


def are_classes(names: Collection[str]) -> bool:
    """False for a lone folder, and for folders that only divide the images, such as part_1 and part_2."""
    return len(names) > 1 and not all(map(_PART.fullmatch, names))


def _is_alphabet(children: dict[str, Counts]) -> bool:
    """Whether the folders only file the classes under their first letters, as in a/abbey and b/bar."""
    return len(children) > 1 and all(
        len(letter) == 1 and trail and re.fullmatch(r"[^\W\d_]{2}\D*", trail[0]) and trail[0][0] == letter
        for letter, child in children.items()
        for trail in child
    )


def _side_folders(counts: Counts) -> list[str]:
    """Within one class: masks/ beside images/."""
    names = _subfolders(counts)
    if not any(map(_IMAGE_FOLDER.fullmatch, names)):
        return []
    return [name for name in names if splits.is_side_folder(name)]


def _without_side_folders(children: dict[str, Counts], known: Collection[str]) -> list[str]:
    """Drops masks/ beside images/, and a few figures beside the classes. Beside no_mask/, mask/ is a class."""
    main = [name for name in children if not splits.is_side_folder(name) or canonical(name) in known]
    if len(main) == 1 and (_IMAGE_FOLDER.fullmatch(main[0]) or len(_subfolders(children[main[0]])) > 1):
        return main
    sizes = {name: sum(child.values()) for name, child in children.items()}
    smallest = min((sizes[name] for name in main), default=0)
    return [name for name in children if name.lower() not in _FIGURE_FOLDERS or sizes[name] >= min(smallest, 10)]


def _refuse_copies(children: dict[str, Counts], where: str) -> None:
    """Folders with the same folders inside are versions of a data set, if those are more or their own names say so."""
    inside = [_subfolders(child).difference(_side_folders(child)) for child in children.values()]
    if len(inside) < 2:
        return
    shared = set.intersection(*inside)
    if len(shared) < 2 or 2 * len(shared) <= len(set.union(*inside)):
        return
    named = any(_VERSION.fullmatch(name) or splits.plain_split(name) for name in children)
    if len(shared) > len(children) or (named and len(children) <= _FEW):
        raise splits.several_configurations(where, children, _IF_CLASSES)
