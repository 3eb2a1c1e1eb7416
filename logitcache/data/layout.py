"""Works out which images are for training and which for validation, and what their classes are."""

import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from logitcache import console
from logitcache.config.data import BY_FOLDER, DataConfig
from logitcache.data import containers, label_files, sidecars, splits, tags, tree
from logitcache.data.listing import Listing, by_extension
from logitcache.data.names import canonical, natural_order
from logitcache.data.opening import Opened, open_all
from logitcache.data.source import NOUNS, Notes, listing_of
from logitcache.data.tables import LABEL_TITLES
from logitcache.errors import counted, some
from logitcache.remote.url import Location, is_location

_MISSING = ("n/a", "#n/a", "na", "nan", "null")


@dataclass
class Layout:
    """What was understood of DATA."""

    name: str
    parts: dict[str, list[Listing]]  # by split; data with no splits is all for training
    notes: Notes = field(default_factory=Notes)
    unopened: list[Location] = field(default_factory=list)  # files of a test split

    @property
    def validation_split(self) -> str | None:
        """The held-out split to score on: the first that has labels. A test split often has none."""
        present = [split for split in splits.HELD_OUT if split in self.parts]
        return min(present, key=lambda split: not has_labels(self.parts[split]), default=None)

    def report(self) -> None:
        lines = []
        for split in (splits.TRAIN, *splits.HELD_OUT):
            if split in self.parts:
                title = f"{split}: " if set(self.parts) != {splits.TRAIN} else ""
                lines.append(f"{title}{describe(self.parts[split])}{self._use_of(split)}")
        if self.unopened:
            lines.append(f"test: {counted(len(self.unopened), 'file')}; not used")
        if len(lines) > 1:
            console.say("\n  ".join([f"Data in {self.name}:", *lines]))
        elif lines:
            console.say(f"Data in {self.name}: {lines[0]}")
        for fact in dict.fromkeys(self.notes.facts):
            console.say(fact)
        for warning in dict.fromkeys(self.notes.warnings):
            console.warn(warning)

    def _use_of(self, split: str) -> str:
        if split == splits.TRAIN:
            return ""
        return "; for validation" if split == self.validation_split and has_labels(self.parts[split]) else "; not used"


def has_labels(listings: Sequence[Listing]) -> bool:
    return any(any(listing.labels) for listing in listings)


def describe(listings: Sequence[Listing]) -> str:
    """Such as "9 images in train/, 3 classes (cat, dog, fox)"."""
    labels = Counter(label for listing in listings for label in listing.labels)
    text = counted(labels.total(), NOUNS[listings[0].root.modality] if listings else "image")
    ends = [
        key.split("/")[:-1] for listing in listings if listing.keys for key in (min(listing.keys), max(listing.keys))
    ]
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*ends))
    if folder := "/".join(names[0] for names in shared):
        text += f" in {folder}"
    unlabelled = labels.pop(None, 0)
    if not labels:
        return f"{text}, no labels"
    classes = natural_order(tags.classes_in(labels))
    if any(isinstance(label, tags.Tags) for label in labels):
        each = sum(count * len(tags.names_of(label)) for label, count in labels.items()) / labels.total()
        text += f", multi-label with {each:.1f} each of {counted(len(classes), 'tag')} ({some(classes)})"
    else:
        text += f", {len(classes):,} {'class' if len(classes) == 1 else 'classes'} ({some(classes)})"
    if origin := next((listing.labelled_by for listing in listings if listing.labelled_by), ""):
        text += f" by {origin}"
    return f"{text}, {unlabelled:,} with no label" if unlabelled else text


def name_of(data: Any) -> str:
    return str(data) if isinstance(data, str) or is_location(data) else f"the {type(data).__name__}"


def understand(data: Any, settings: DataConfig) -> Layout:
    """One table that plainly has several labels for an image makes all of the data multi-label."""
    with listing_of(settings.modality):
        try:
            return _understand(data, settings)
        except tags.SeveralLabels as found:
            if settings.task:
                raise
            several = {"task": "multilabel", "label_separator": found.separator}
            return _understand(data, settings.model_copy(update=several))


def _understand(data: Any, settings: DataConfig) -> Layout:
    layout = Layout(name_of(data), {})
    sources = open_all(data, settings, layout.notes)
    layout.unopened = sources.unopened
    wanted = settings.label_column
    trees = [each for each in sources.opened if each.contents.keys_are_paths]
    for each in trees:
        if each.file or any(file.key.endswith(".cls") for file in each.contents.other_files):
            is_shard = each.file is not None and containers.is_numbered(each.file)
            sidecars.keep_main_images(each.contents, each.root.name, is_shard)
            sidecars.keep_one_format(each.contents, each.root.name)
            sidecars.read_labels(each.root, each.contents, settings)
    _read_folders(trees, layout.name, certain=wanted == BY_FOLDER)
    for each in trees:
        if not each.file and (wanted or not any(each.contents.labels)):
            sidecars.read_labels(each.root, each.contents, settings)
    if trees and wanted != BY_FOLDER:
        holders = [*trees, sources.around] if sources.around else trees
        files = [file for each in holders for file in label_files.among(each.root, each.contents)]
        label_files.Annotator([(each.root, each.contents) for each in trees], settings, layout.notes).apply(files)
    _split_by_file_names(trees)
    if wanted != BY_FOLDER and settings.modality == "image":
        for each in trees:
            sidecars.leave_out_masks(each.contents)
    _name_classes_by_files(sources.opened)
    _collect(layout, sources.opened)
    if sources.around and layout.parts:
        next(iter(layout.parts.values()))[0].ignored += by_extension(sources.around.contents.other_files)
    if trees and len(layout.parts) == 1:
        label_files.warn_of_unread_splits([each.contents for each in trees], layout.notes)
    _drop_placeholder_labels(layout)
    _doubt_spellings(layout)
    return layout


def _read_folders(trees: Sequence[Opened], where: str, certain: bool) -> None:
    """Gives each image the split and the class that its folders say, unless it has its own."""
    folders = [[key.rpartition("/")[0] for key in each.contents.keys] for each in trees]
    counts: dict[str | None, Counter[str]] = defaultdict(Counter)  # by the split of the archive
    for each, names in zip(trees, folders):
        counts[each.split].update(names)
    certain = certain or any(each.contents.labelled_by for each in trees)

    divided: dict[tuple[str | None, str], tuple[str | None, tree.Trail]] = {}
    rests: dict[str | None, Counter[tree.Trail]] = defaultdict(Counter)
    for outer, counter in counts.items():
        trails = {name: tuple(name.split("/")) if name else () for name in counter}
        division = tree.divide({trails[name]: count for name, count in counter.items()}, where, merge=certain)
        for name, trail in trails.items():
            if trail in division or not division:
                split, rest = division.get(trail, (outer, trail))
                split = outer if outer in splits.HELD_OUT else split
                divided[outer, name] = split, rest
                rests[split][rest] += counter[name]

    known: set[str] = set()
    classes = {}
    lone_class = not any(each.file for each in trees)  # an archive's only folder just wraps its files
    for split in sorted(rests, key=lambda split: split in splits.HELD_OUT):
        classes[split] = tree.classes(rests[split], where, known, lone_class=lone_class, certain=certain)
        known |= {canonical(label) for label in classes[split].values() if label and split not in splits.HELD_OUT}

    for each, names in zip(trees, folders):
        verdicts = {}
        for name in set(names):
            split, rest = divided.get((each.split, name), (splits.LEFT_OUT, ()))
            kept = rest in classes.get(split, ())
            verdicts[name] = (split, classes[split][rest]) if kept else (splits.LEFT_OUT, None)
        contents = each.contents
        contents.splits = [own or verdicts[name][0] for own, name in zip(contents.splits, names)]
        if not contents.labelled_by:
            contents.labels = [own or verdicts[name][1] for own, name in zip(contents.labels, names)]


def _split_by_file_names(trees: Sequence[Opened]) -> None:
    """Images that nothing else has split, and that are all named like train_001.jpg or test_001.jpg."""
    if any(each.split or any(each.contents.splits) for each in trees):
        return
    found = []
    for each in trees:
        names = (key.rpartition("/")[2].rpartition(".")[0] for key in each.contents.keys)
        found.append(list(itertools.takewhile(bool, map(splits.split_of, names))))
        if len(found[-1]) < len(each.contents.keys):
            return
    kinds = {split for each in found for split in each}
    if splits.TRAIN in kinds and kinds <= {splits.TRAIN, *splits.HELD_OUT}:
        for each, own in zip(trees, found):
            each.contents.splits = own


def _name_classes_by_files(opened: Sequence[Opened]) -> None:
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
        each.contents.labels = [own or label for own in each.contents.labels]


def _collect(layout: Layout, opened: Sequence[Opened]) -> None:
    left_out = []
    for each in opened:
        contents = each.contents
        layout.notes.facts += contents.notes.facts
        layout.notes.warnings += contents.notes.warnings
        whole = Listing(
            each.root,
            [each.root.prefix + key for key in contents.keys] if each.root.prefix else contents.keys,
            contents.labels,
            contents.spans,
            by_extension(contents.other_files),
            contents.class_order,
            contents.labelled_by,
        )
        rows: dict[str, list[int]] = defaultdict(list)
        outer = each.split or splits.TRAIN
        for number, split in enumerate(contents.splits):
            rows[outer if split in (None, splits.TRAIN) else str(split)].append(number)
        left_out += [whole.keys[number] for number in rows.pop(splits.LEFT_OUT, ())]
        for split, numbers in (rows or {outer: []}).items():
            layout.parts.setdefault(split, []).append(whole.take(numbers))
    if left_out:
        layout.notes.warnings.append(
            f"Leaving out {counted(len(left_out), 'picture')} that no split, class or metadata file has: "
            f"{some(left_out, 3)}."
        )
    if len(layout.parts) == 1:  # a lone test split is all that there is
        layout.parts = {splits.TRAIN: next(iter(layout.parts.values()))}


def _drop_placeholder_labels(layout: Layout) -> None:
    """A held-out split whose images are all of one class that training lacks, such as "unknown", has no labels.

    Nor has one in which no image has a tag, such as a sample submission.
    """

    def classes(split: str) -> set[str]:
        return {canonical(name) for part in layout.parts.get(split, ()) for name in tags.classes_in(part.labels)}

    known = classes(splits.TRAIN)
    for split in splits.HELD_OUT:
        if known and len(found := classes(split)) <= 1 and not found & known:
            for listing in layout.parts.get(split, ()):
                listing.labels = [None] * len(listing.keys)


def _doubt_spellings(layout: Layout) -> None:
    """`cat`, `Cat` and `cat.` stay three classes, as `a` and `A` must, but they are usually a slip."""
    names = {name for parts in layout.parts.values() for part in parts for name in tags.classes_in(part.labels)}
    alike = defaultdict(list)
    for name in natural_order(names):
        alike[re.sub(r"[\s_.]", "", unicodedata.normalize("NFKC", name).casefold())].append(name)
    groups = [" and ".join(map(repr, group)) for text, group in alike.items() if len(group) > 1 and not text.isdigit()]
    if groups:
        layout.notes.warnings.append(f"These count as different classes, though spelt alike: {some(groups, 3)}.")
    if missing := [name for text in _MISSING for name in alike.get(text, ())]:
        layout.notes.warnings.append(f"'{missing[0]}' counts as a class. Leave a label empty if an image has none.")
