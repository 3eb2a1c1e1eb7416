"""Works out which images are for training and which for validation, and what their classes are."""

import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from logitcache import console
from logitcache.config.data import BY_FOLDER, DataConfig, WithoutLabels
from logitcache.data import decisions, splits, tags
from logitcache.data.class_names import canonical, natural_order
from logitcache.data.doubts import Doubt, DoubtIfUnlabelled
from logitcache.data.layouts import containers, label_files, path_names, sidecars, unused_files
from logitcache.data.layouts.annotator import Annotator
from logitcache.data.layouts.opening import Opened, open_all
from logitcache.data.listing import Listing, by_extension
from logitcache.data.source import NOUNS, Notes, listing_of
from logitcache.errors import counted, some
from logitcache.remote.url import Location, is_location

_MISSING = ("n/a", "#n/a", "na", "nan", "null", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!")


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


def understand(data: Any, settings: DataConfig, record: decisions.Record | None = None) -> Layout:
    """Obeys what `record` says about this data, and adds to it what had to be guessed.

    One table that plainly has several labels for an image makes all of the data multi-label.
    """
    record = {} if record is None else record
    with listing_of(settings):
        try:
            with decisions.following(record):
                return _understand(data, settings.model_copy(update=decisions.settle("implied settings", {})))
        except tags.SeveralLabels as found:
            if settings.task:
                raise
            several = {"task": "multilabel", "label_separator": found.separator}
            with decisions.following(record):
                decisions.note("implied settings", several)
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
            _read_sidecars(each, settings)
    earlier = path_names.read_folders(trees, layout.name, layout.notes, certain=wanted == BY_FOLDER)
    for each in trees:
        if not each.file and (wanted or not any(each.contents.labels) or _decided(each).get("labels in") == "sidecars"):
            _read_sidecars(each, settings)
        if any(each.contents.labels):
            with decisions.about(each.name):
                decisions.note("labels in", "sidecars" if each.contents.labelled_by else "folders")
    named = {split for each in trees for split in (each.split, *set(each.contents.splits)) if split}
    annotator = _read_label_files(trees, sources.around, settings, layout.notes, earlier)
    path_names.split_by_file_names(trees)
    if wanted != BY_FOLDER and settings.modality == "image":
        for each in trees:
            sidecars.leave_out_masks(each.contents)
    path_names.name_classes_by_files(sources.opened)
    _collect(layout, sources.opened)
    if sources.around and layout.parts:
        next(iter(layout.parts.values()))[0].ignored += by_extension(sources.around.contents.other_files)
    _drop_placeholder_labels(layout)
    _judge_unused(layout, annotator, named, settings)
    _doubt_spellings(layout, certain=wanted == BY_FOLDER)
    return layout


def _read_label_files(
    trees: Sequence[Opened], around: Opened | None, settings: DataConfig, notes: Notes, earlier: set[str]
) -> Annotator:
    only_held_out = isinstance(settings, WithoutLabels)
    listed = [(each.root, each.contents) for each in trees]
    annotator = Annotator(listed, settings, notes, earlier)
    if trees and (only_held_out or settings.label_column != BY_FOLDER):
        holders = [*trees, around] if around else trees
        files = [file for each in holders for file in label_files.among(each.root, each.contents)]
        with decisions.about("(label files)"):
            if only_held_out:
                annotator.hold_out(files)
            else:
                annotator.apply(files)
    return annotator


def _judge_unused(layout: Layout, annotator: Annotator, named: set[str], settings: DataConfig) -> None:
    """`named` holds the splits that have folders or archives of their own."""
    judge = unused_files.Judge(layout.parts, named, trains_on_the_rest=annotator.given.trains_on_the_rest)
    warnings = layout.notes.warnings
    warnings[:] = [each for each in warnings if not isinstance(each, DoubtIfUnlabelled) or judge.training_lacks_labels]
    warnings += judge.doubts(annotator.unused, of_labels=not isinstance(settings, WithoutLabels))


def _decided(opened: Opened) -> Mapping[str, Any]:
    with decisions.about(opened.name):
        return decisions.stored()


def _read_sidecars(opened: Opened, settings: DataConfig) -> None:
    if _decided(opened).get("labels in") != "folders":
        with decisions.about(opened.name), decisions.about("(sidecars)"):
            sidecars.read_labels(opened.root, opened.contents, settings)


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
    # A lone test split is all that there is, and stays for training when others are added.
    lone = next(iter(layout.parts)) if len(layout.parts) == 1 else None
    lone = decisions.settle("only split", lone) or lone
    if lone in layout.parts and lone != splits.TRAIN:
        layout.parts.setdefault(splits.TRAIN, []).extend(layout.parts.pop(lone))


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


def _doubt_spellings(layout: Layout, certain: bool) -> None:
    """`cat`, `Cat` and `cat.` are usually a slip, unlike `a` and `A` or the names that a data set declares."""
    listings = [listing for part in layout.parts.values() for listing in part]
    declared = {name for listing in listings for name in listing.class_order or ()}
    names = set() if certain else {name for listing in listings for name in tags.classes_in(listing.labels)}
    alike = defaultdict(list)
    for name in natural_order(names - declared):
        alike[re.sub(r"[\s_.]", "", unicodedata.normalize("NFKC", name).casefold())].append(name)
    slips = [
        group for text, group in alike.items() if len(group) > 1 and len(text) > 1 and not text.lstrip("-").isdigit()
    ]
    if slips:
        pairs = some([" and ".join(map(repr, group)) for group in slips], 3)
        layout.notes.warnings.append(
            Doubt(f"These count as different classes, though spelt alike: {pairs}. Rename one.")
        )
    if missing := [name for text in _MISSING for name in alike.get(text, ())]:
        layout.notes.warnings.append(
            Doubt(f"'{missing[0]}' counts as a class. Leave a label empty if an image has none.")
        )
