"""The splits and classes that the names of folders, images and archives give."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from logitcache.data import decisions, splits
from logitcache.data.class_names import canonical
from logitcache.data.layouts import containers, folder_tree
from logitcache.data.layouts.opening import Opened
from logitcache.data.source import Notes
from logitcache.data.tables.column_titles import LABEL_TITLES

Verdict = tuple[str | None, str | None]  # a folder's split and class


def read_folders(trees: Sequence[Opened], where: str, notes: Notes, certain: bool) -> set[str]:
    """Gives each image the split and the class that its folders say, unless it has its own.

    Returns the folders, as the listings' keys spell them, about which this had been decided before.
    """
    folders = [[key.rpartition("/")[0] for key in each.contents.keys] for each in trees]
    counts: dict[str | None, Counter[str]] = defaultdict(Counter)  # by the split of the archive
    for each, names in zip(trees, folders):
        counts[each.split].update(names)
    certain = certain or any(each.contents.labelled_by for each in trees)
    lone_class = not any(each.file for each in trees)  # an archive's only folder just wraps its files
    with decisions.about("(folders)"):
        stored = decisions.stored()
        verdicts = decisions.once_each(
            [_folder_name(outer, name) for outer in counts for name in counts[outer]],
            lambda: _like_siblings(_guess_folders(counts, where, certain, lone_class), stored),
            notes.warnings,
        )
    earlier = set()
    for each, names in zip(trees, folders):
        own = {name: verdicts.get(_folder_name(each.split, name), (splits.LEFT_OUT, None)) for name in set(names)}
        earlier |= {(each.root.prefix + name).rstrip("/") for name in own if _folder_name(each.split, name) in stored}
        contents = each.contents
        contents.splits = [split or own[name][0] for split, name in zip(contents.splits, names)]
        if not contents.labelled_by:
            contents.labels = [label or own[name][1] for label, name in zip(contents.labels, names)]
    return earlier


def _folder_name(outer: str | None, folder: str) -> str:
    """`outer` is the split of the archive that holds it."""
    return f"{outer or '.'}/{folder}"


def _guess_folders(
    counts: dict[str | None, Counter[str]], where: str, certain: bool, lone_class: bool
) -> dict[str, Verdict]:
    divided: dict[tuple[str | None, str], tuple[str | None, folder_tree.Trail]] = {}
    rests: dict[str | None, Counter[folder_tree.Trail]] = defaultdict(Counter)
    for outer, counter in counts.items():
        trails = {name: tuple(name.split("/")) if name else () for name in counter}
        division = folder_tree.divide({trails[name]: count for name, count in counter.items()}, where, merge=certain)
        for name, trail in trails.items():
            if trail in division or not division:
                split, rest = division.get(trail, (outer, trail))
                split = outer if outer in splits.HELD_OUT else split
                divided[outer, name] = split, rest
                rests[split][rest] += counter[name]

    known: set[str] = set()
    classes = {}
    for split in sorted(rests, key=lambda split: split in splits.HELD_OUT):
        classes[split] = folder_tree.classes(rests[split], where, known, lone_class=lone_class, certain=certain)
        known |= {canonical(label) for label in classes[split].values() if label and split not in splits.HELD_OUT}

    verdicts: dict[str, Verdict] = {}
    for outer, counter in counts.items():
        for name in counter:
            split, rest = divided.get((outer, name), (splits.LEFT_OUT, ()))
            kept = rest in classes.get(split, ())
            verdicts[_folder_name(outer, name)] = (split, classes[split][rest]) if kept else (splits.LEFT_OUT, None)
    return verdicts


def _like_siblings(guessed: dict[str, Verdict], stored: Mapping[str, Verdict]) -> dict[str, Verdict]:
    """Where the guess would no longer take a class folder for one, a new folder beside it is a class all the same."""
    homes = {
        posixpath.dirname(name): split
        for name, (split, label) in stored.items()
        if label == posixpath.basename(name) and name in guessed and guessed[name][1] != label
    }
    verdicts = dict(guessed)
    for name in guessed:
        parent, own = posixpath.split(name)
        if own and parent in homes and not splits.plain_split(own):
            verdicts[name] = homes[parent], own
    return verdicts


def split_by_file_names(trees: Sequence[Opened]) -> None:
    if decisions.once("splits by file names", lambda: _are_named_for_splits(trees)):
        for each in trees:
            named = zip(each.contents.splits, map(_split_in_name, each.contents.keys))
            each.contents.splits = [own or (split if split != splits.TRAINVAL else None) for own, split in named]


def _split_in_name(key: str) -> str | None:
    return splits.split_of(key.rpartition("/")[2].rpartition(".")[0])


def _are_named_for_splits(trees: Sequence[Opened]) -> bool:
    """Whether nothing else has split the images, and all are named like train_001.jpg or test_001.jpg."""
    if any(each.split or any(each.contents.splits) for each in trees):
        return False
    kinds = set()
    for split in (_split_in_name(key) for each in trees for key in each.contents.keys):
        if split not in (splits.TRAIN, *splits.HELD_OUT):
            return False
        kinds.add(split)
    return splits.TRAIN in kinds


def name_classes_by_files(opened: Sequence[Opened]) -> None:
    """Files with no labels inside may be one for each class: cat.tar, or label=cat/part-0.parquet."""
    files = [(each, each.file) for each in opened if each.file and each.contents.keys]
    training = [file for each, file in files if each.split not in splits.HELD_OUT]
    per_class = len(training) > 1 and not all(map(containers.is_numbered, training))
    for each, file in files:
        if each.contents.labelled_by:
            continue
        partitions = dict(name.split("=", 1) for name in file.parts[:-1] if "=" in name)
        label = next((value for title, value in partitions.items() if title in LABEL_TITLES), None)
        is_split = each.split is not None and splits.split_of(containers.stem(file)) == each.split
        if label is None and per_class and each.contents.keys_are_paths and not is_split:
            label = containers.stem(file)
        with decisions.about(each.name):
            label = decisions.settle("class", label)
        each.contents.labels = [own or label for own in each.contents.labels]
