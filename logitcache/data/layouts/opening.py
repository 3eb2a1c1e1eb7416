"""From DATA, as the user gave it, to the sources that hold its images."""

import contextlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from logitcache.config.data import BY_FOLDER, DataConfig
from logitcache.data import at_urls, decisions, patterns, splits
from logitcache.data.layouts import containers
from logitcache.data.listing import Listing, Root
from logitcache.data.source import Contents, NoImages, Notes, Source, listing_of, open_source
from logitcache.data.sources import arrow
from logitcache.data.tables import label_columns
from logitcache.data.tags import Label
from logitcache.errors import ConfigError, some
from logitcache.remote.url import Location, Url, is_location, relative

MOST_STRAYS = 50  # more pictures than this beside archives are the data themselves


@dataclass
class Opened:
    root: Root
    contents: Contents
    file: Location | None = None  # if it is one of the files of a folder or a pattern
    split: str | None = None  # by that file's path
    name: str = ""  # that path, from the folder


@dataclass
class Sources:
    opened: list[Opened]
    around: Opened | None = None  # the folder in which they lie, with no images
    unopened: list[Location] = field(default_factory=list)  # files of a test split that nothing needs


def paths_of(data: Path) -> list[Path]:
    paths = [data] if data.exists() else [Path(name) for name in patterns.expand(os.fspath(data))]
    for path in paths or [data]:
        if not path.exists():
            raise ConfigError(f"There is no data at {path}.")
    return paths


def open_all(data: Any, settings: DataConfig, notes: Notes) -> Sources:
    if isinstance(data, Url):
        return _open_url(data, settings, notes)
    if not isinstance(data, Path):
        return Sources([_open(data, settings)])
    if data.is_dir():
        return _open_folder(data, settings, notes)
    paths = paths_of(data)
    base = Path(os.path.commonpath([path.parent for path in paths]))
    return _open_files(paths, base, settings, notes, merge=True)


def every_sample(data: Any, settings: DataConfig) -> list[Listing]:
    """All that local data holds, with no labels. Nothing is taken for a split, a mask or another configuration."""
    opened: list[Opened] = []
    with listing_of(settings), contextlib.suppress(ConfigError):
        paths = paths_of(data) if isinstance(data, Path) else [data]
        if isinstance(data, Path) and data.is_dir():
            opened.append(_open(data, settings))
            paths = containers.among(data, opened[0].contents.other_files)
        for path in paths:
            opened += _open_whole(path, settings)
    opened = [each for each in opened if each.contents.keys]
    listings = []
    for each in opened:
        contents = each.contents
        root = each.root
        if os.path.isfile(root.name) and not (len(opened) == 1 and contents.keys_are_paths):
            name = Path(os.path.relpath(root.name, data if data.is_dir() else os.path.dirname(root.name)))
            root = replace(root, prefix=f"{name.as_posix()}/")
        keys = [root.prefix + key for key in contents.keys]
        listings.append(Listing(root, keys, [None] * len(keys), contents.spans))
    return listings


def _open_whole(data: Any, settings: DataConfig) -> list[Opened]:
    """Rows give their first column of images too, which may be another than is guessed."""
    suffix = data.suffix.lower() if isinstance(data, Path) else ""
    readings: list[dict[str, Any]] = [{}, {arrow.IMAGE_COLUMN: 0}] if suffix in (".parquet", ".arrow") else [{}]
    opened = []
    try:
        for answers in readings:
            with decisions.following({"": answers | {label_columns.SPLITS: None}}):
                opened.append(_open(data, settings))
    except ConfigError:
        return []
    return opened[:1] if opened[0].contents.spans == opened[-1].contents.spans else opened


def _open_url(url: Url, settings: DataConfig, notes: Notes) -> Sources:
    urls = at_urls.expand(url)
    if urls == [url] and urls[0].is_dir() and not at_urls.is_archive(url):
        return _open_folder(urls[0], settings, notes)
    return _open_files(urls, at_urls.common_folder(urls), settings, notes, merge=True)


def _archives_at_urls(by_path: dict[Location, str | None], notes: Notes) -> dict[Any, Source]:
    if not (urls := [path for path in by_path if isinstance(path, Url)]):
        return {}
    return at_urls.open_archives(urls, [url for url in urls if by_path[url] != splits.TEST], notes.facts)


def _open(data: Any, settings: DataConfig, source: Source | None = None) -> Opened:
    source = source or open_source(data)
    if source is None:
        raise ConfigError(
            f"{data} is not a folder, a list (CSV, TSV, JSON), or a tar, zip, Parquet, Arrow or .npz file."
        )
    contents = source.list(settings)
    _check_listing(contents, data)
    if settings.modality == "audio" and contents.keys_are_paths:
        contents.prefer_sound_files()
    root = replace(Root.of(source, contents.folder or data), clip_decoding=settings.clip_decoding)
    return Opened(replace(root, pixel_range=settings.pixel_range, modality=settings.modality), contents)


def _check_listing(contents: Contents, data: Any) -> None:
    """A source may pass on its format's own words for splits. Any other word would silently lose its images."""
    name = data if is_location(data) else type(data).__name__
    words = set(contents.splits) - {None, splits.TRAIN, splits.LEFT_OUT, *splits.HELD_OUT}
    meanings = {word: splits.plain_split(str(word)) for word in words}
    for word, split in meanings.items():
        if split not in (splits.TRAIN, *splits.HELD_OUT):
            raise ConfigError(f"{name} has the split '{word}'. Call it train, validation or test.")
    if meanings:
        contents.splits = [meanings.get(split, split) for split in contents.splits]
    if not contents.keys_are_paths and len(set(contents.keys)) < len(contents.keys):
        twice = [key for key, count in Counter(contents.keys).items() if count > 1]
        raise ConfigError(f"{name} lists {some(twice)} more than once. Give each image a name of its own.")


def _open_part(path: Location, split: str | None, settings: DataConfig, source: Source | None) -> Opened:
    """A test file often lacks the column of labels."""
    try:
        return _open(path, settings, source)
    except label_columns.NoLabelColumn:
        if split != splits.TEST:
            raise
        return _open(path, settings.model_copy(update={"label_column": BY_FOLDER}), source)


def _open_folder(folder: Location, settings: DataConfig, notes: Notes) -> Sources:
    """The folder's own images, or else the files in it that hold images."""
    top = _open(folder, settings)
    files = containers.among(folder, top.contents.other_files)
    loose = top.contents.keys
    earlier = decisions.stored().get("loose images")  # how many were the data; 0 if the files were
    if earlier and 2 * len(loose) <= earlier:  # they may have been packed since
        earlier = None
    decisions.note("loose images", len(loose))
    if not files or earlier or (earlier is None and not _could_be_strays(loose)):
        return Sources([top])
    about_files = Notes()
    try:
        packed = _open_files(files, folder, settings, about_files, merge=settings.label_column == BY_FOLDER)
    except NoImages:
        if not loose:
            raise
        return Sources([top])
    main = [key for key in loose if not any(map(splits.is_side_folder, key.split("/")[:-1]))]
    if earlier is None and loose and sum(len(each.contents.keys) for each in packed.opened) <= len(main):
        return Sources([top])
    decisions.note("loose images", 0)
    notes.facts += about_files.facts
    notes.warnings += about_files.warnings
    if loose:
        notes.facts.append(f"The pictures beside the data are not used: {some(loose, 3)}.")
    used = {relative(path, folder).as_posix() for path in files}
    packed.around = Opened(top.root, Contents(other_files=[f for f in top.contents.other_files if f.key not in used]))
    return packed


def _could_be_strays(keys: Sequence[str]) -> bool:
    folders = Counter(key.rpartition("/")[0] for key in keys)
    main = [count for name, count in folders.items() if not any(map(splits.is_side_folder, name.split("/")))]
    return sum(main) <= MOST_STRAYS and sum(count > 1 for count in main) < 2


def _open_files(
    paths: Sequence[Location], base: Location, settings: DataConfig, notes: Notes, *, merge: bool
) -> Sources:
    """With `merge`, all the files belong together, even in folders that look like configurations."""
    by_path = _splits_of(paths, base, notes, merge)
    remote = _archives_at_urls(by_path, notes)
    sources = Sources([])
    empty = []
    for path, split in sorted(by_path.items(), key=lambda item: item[1] == splits.TEST):
        if split == splits.TEST and any(
            o.split == splits.VALIDATION and o.contents.labelled_by for o in sources.opened
        ):
            sources.unopened.append(path)
            continue
        name = relative(path, base).as_posix()
        try:
            with decisions.about(name):
                opened = _open_part(path, split, settings, remote.get(path))
            sources.opened.append(replace(opened, file=path, split=split, name=name))
        except NoImages as error:
            empty.append(error)
    if empty and not any(each.contents.keys for each in sources.opened):
        raise empty[0]
    notes.warnings += [f"{error} That file is not used." for error in empty[:3]]
    per_split = Counter(each.split for each in sources.opened)
    for each in sources.opened:
        with decisions.about(each.name):
            alone = decisions.settle("alone", each.contents.keys_are_paths and per_split[each.split] == 1)
        if not each.contents.folder and not alone:
            each.root = replace(each.root, prefix=f"{each.name}/")
    _refuse_mixtures(sources.opened, base, merge)
    return sources


def _splits_of(paths: Sequence[Location], base: Location, notes: Notes, merge: bool) -> dict[Location, str | None]:
    names = {relative(path, base).as_posix(): path for path in paths}

    def guess() -> dict[str, str | None]:
        found = containers.divide(paths, base, notes, merge=merge)
        return {name: found.get(path, splits.LEFT_OUT) for name, path in names.items()}

    with decisions.about("(files)"):
        found = decisions.once_each(names, guess, notes.warnings)
    used = [name for name in names if found.get(name, splits.LEFT_OUT) != splits.LEFT_OUT]
    if others := [name for name in names if found.get(name) == splits.LEFT_OUT]:
        notes.warnings.append(
            f"Leaving out {some(others)}, which belong to neither the training nor the validation part."
        )
    return {names[name]: found[name] for name in used}


def _refuse_mixtures(opened: Sequence[Opened], base: Location, merge: bool) -> None:
    training = [each for each in opened if each.split in (None, splits.TRAIN) and each.contents.keys and each.file]
    by_column = {each.contents.labelled_by for each in training if each.contents.labelled_by.startswith("the column")}
    if len(by_column) > 1:
        raise ConfigError(f"The files in {base} have their labels in {some(sorted(by_column))}. Set label_column.")
    for each in opened:
        if each.split == splits.TEST and by_column and each.contents.labelled_by not in by_column:
            each.contents.labels = [None] * len(each.contents.keys)  # some other column was taken for them
    if merge:
        return
    folders: dict[str, set[Label]] = defaultdict(set)
    whole = []
    for each in training:
        assert each.file
        if containers.is_numbered(each.file) or not each.contents.keys_are_paths:
            names = relative(each.file, base).parts[:-1]
            trail = [name for name in names if not containers.is_part(name) and not splits.plain_split(name)]
            folders["/".join(trail) or "."].update(each.contents.labels)
        if set(each.contents.splits) & set(splits.HELD_OUT) and not re.search(r"[-_.]0\d|-of-", each.file.name):
            whole.append(each.file.name)
    one_class_each = all(len(labels) == 1 and None not in labels for labels in folders.values())
    together = " To use several, name their files with a pattern such as '{a,b}/part-{0..9}.tar'."
    if len(folders) > 1 and not one_class_each:
        raise splits.several_configurations(str(base), folders, together)
    if len(whole) > 1:
        raise splits.several_configurations(str(base), whole, together)
