"""Files that belong to one image, as WebDataset defines them: NAME.jpg, NAME.cls and NAME.json are one sample."""

import json
import posixpath
import re
from collections import defaultdict
from typing import Any

from logitcache.config.data import BY_FOLDER, DataConfig
from logitcache.data import decisions, splits
from logitcache.data.doubts import Doubt, DoubtIfUnlabelled
from logitcache.data.listing import Root
from logitcache.data.source import Contents, Entry
from logitcache.data.tables import label_columns, table_files
from logitcache.data.tables.column_titles import LABEL_TITLES, plain_title
from logitcache.errors import ConfigError, some
from logitcache.text import decode_text

MAX_BYTES = 1 << 20
_LABEL_FIELDS = ("cls", "cls2", "class", "label", "label.txt", "cls.txt", "class.txt", "label.cls", "labels.cls")
_MAIN_FIELDS = ("", "image", "img", "rgb", "input")
_MASK = re.compile(r"(.*)[-_ ](mask|seg|segmentation|gt|superpixels)([-_ ]?\d)?\.\w+", re.IGNORECASE)
_MASK_WORD = re.compile(r"[-_ ](?:mask|seg|gt|superpixels)")


def _first_dot(key: str) -> tuple[str, str]:
    """The sample's name, which ends at the first dot of the file's name, and the field."""
    folder, slash, name = key.rpartition("/")
    stem, _, field = name.partition(".")
    return folder + slash + stem, field


def keep_main_images(contents: Contents, name: str, is_shard: bool) -> None:
    """Leaves out the masks and other second images of each sample. cat.1.jpg and cat.2.jpg are two samples."""
    dotted = {_first_dot(key)[0] for key in contents.keys if key.count(".", key.rfind("/") + 1) > 1}
    if not dotted:
        return
    samples: dict[str, dict[str, int]] = defaultdict(dict)
    for number, key in enumerate(contents.keys):
        sample, field = _first_dot(key)
        if sample in dotted:
            samples[sample][field.rpartition(".")[0].lower()] = number
    described = {file.key.rpartition(".")[0] for file in contents.other_files}
    left_out = set()
    for sample, fields in samples.items():
        main = next((field for field in _MAIN_FIELDS if field in fields), None)
        numbered = any(field[:1].isdigit() for field in fields)
        if len(fields) < 2 or (sample not in described and (main is None or numbered or not is_shard)):
            continue
        if main is None:
            raise _several_images(sample, name, sorted(fields))
        for field, number in fields.items():
            if field != main:
                contents.splits[number] = splits.LEFT_OUT
                left_out.add(field)
    if left_out:
        contents.notes.facts.append(f"Each sample's further images are not used: {some(sorted(left_out))}.")


def keep_one_format(contents: Contents, name: str) -> None:
    """NAME.jpg and NAME.png with one NAME.cls are one sample. The JPEG is its picture, as masks are stored exactly."""
    stems = [key.rpartition(".")[0] for key in contents.keys]
    if len(set(stems)) == len(stems):
        return
    described = {file.key.rpartition(".")[0] for file in contents.other_files}
    samples = defaultdict(list)
    for number, stem in enumerate(stems):
        if stem in described and contents.splits[number] != splits.LEFT_OUT:
            samples[stem].append(number)
    for stem, numbers in samples.items():
        others = [number for number in numbers if not contents.keys[number].lower().endswith((".jpg", ".jpeg"))]
        if len(numbers) == len(others) + 1:
            for number in others:
                contents.splits[number] = splits.LEFT_OUT
        elif len(numbers) > 1:
            raise _several_images(stem, name, [contents.keys[number] for number in numbers])


def _several_images(sample: str, name: str, images: list[str]) -> ConfigError:
    return ConfigError(
        f"The sample {sample} in {name} has several images ({some(images)}). Call the one to learn from NAME.jpg or "
        "NAME.image.jpg, and the others like NAME.mask.png."
    )


def leave_out_masks(contents: Contents) -> None:
    """NAME_mask.png is no image of its own if NAME.png lies beside it."""
    if not _MASK_WORD.search("\n".join(contents.keys).lower()):
        return
    stems = {key.rpartition(".")[0] for key in contents.keys}
    for number, key in enumerate(contents.keys):
        if (mask := _MASK.fullmatch(key)) and mask[1] in stems:
            contents.splits[number] = splits.LEFT_OUT


def read_labels(root: Root, contents: Contents, settings: DataConfig) -> None:
    """Labels the images that have a file of their own name, and takes those files out of `other_files`."""
    wanted = settings.label_column
    if wanted == BY_FOLDER or not contents.other_files:
        return
    owners = {_first_dot(key)[0] for key in contents.keys} | {key.rpartition(".")[0] for key in contents.keys}
    files: dict[Entry, tuple[str, str]] = {}
    for file in contents.other_files:
        for sample, ending in (file.key.rpartition(".")[::2], _first_dot(file.key)):
            field = ending if ending == wanted else ending.lower()
            may_be_label = field in (*_LABEL_FIELDS, "json", wanted) or field.endswith(".cls")
            if may_be_label and sample in owners and file.size <= MAX_BYTES:
                files.setdefault(file, (sample, field))
    if not files:
        return
    records: dict[str, dict[str, Any]] = defaultdict(dict)
    found = root.read([file.key for file in files], [(file.offset, file.size) for file in files])
    failures = []
    for (file, (sample, field)), data in zip(files.items(), found):
        try:
            text = decode_text(data or b"", root.prefix + file.key).strip()
            if field == "json":
                records[sample] = _json_fields(text, root.prefix + file.key, settings) | records[sample]
            else:
                title = "label" if field in _LABEL_FIELDS and field != wanted else field
                records[sample][title] = -1 if text == "-1" else text
        except ConfigError as error:
            failures.append((sample, f"{error} That file may hold a label. Correct it, or set label_column=folder."))
    if wanted != "split":
        _hold_out(contents, {sample: record.pop("split") for sample, record in records.items() if "split" in record})
    if not settings.lists_tags and wanted != "tags":  # scraped `tags` often are no labels
        has_tags = [record.pop("tags", None) for record in records.values()]
        if any(has_tags) and not any(records.values()) and settings.task is None:
            text = "The JSON files have `tags`. If those are the labels, --set task=multilabel; if not, task=single."
            contents.notes.warnings.append(DoubtIfUnlabelled(text))
    kind = Doubt if any(records.values()) else DoubtIfUnlabelled
    contents.notes.warnings += [kind(text) for sample, text in failures if not records.get(sample)][:1]
    table = table_files.Table.of_records(root.name, list(records.values()))
    if wanted and not any(column.title == wanted for column in table.columns):
        return
    labels = label_columns.find_labels(table, settings, contents.notes, guess=False)
    by_sample = dict(zip(records, labels.values))
    contents.labels = [by_sample.get(k.rpartition(".")[0], by_sample.get(_first_dot(k)[0])) for k in contents.keys]
    if labels.origin:
        endings = sorted({posixpath.splitext(file.key)[1] for file in files})
        contents.labelled_by = f"each image's {' or '.join(endings)} file"
        contents.other_files = [file for file in contents.other_files if file not in files]


def _hold_out(contents: Contents, stated: dict[str, Any]) -> None:
    """`stated` has the field `split` of each sample's JSON file."""
    if not decisions.settle("may name splits", not decisions.stored()) or not stated:
        return
    for number, key in enumerate(contents.keys):
        split = splits.plain_split(str(stated.get(key.rpartition(".")[0], stated.get(_first_dot(key)[0]))))
        if split in splits.HELD_OUT and contents.splits[number] is None:
            contents.splits[number] = split


def _json_fields(text: str, name: str, settings: DataConfig) -> dict[str, Any]:
    """The split, and the fields that may be the label. A bare number or string is one."""
    try:
        content = json.loads(text or "null")
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{name} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        is_label = isinstance(content, str | int) or (settings.lists_tags and isinstance(content, list))
        return {"label": content} if is_label else {}
    return {
        key: -1 if value == "-1" else value
        for key, value in content.items()
        if key in (settings.label_column, "split") or plain_title(key) in LABEL_TITLES
    }
