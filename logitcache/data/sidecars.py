"""Files that belong to one image, as WebDataset defines them: NAME.jpg, NAME.cls and NAME.json are one sample."""

import json
import posixpath
from collections import defaultdict
from typing import Any

from logitcache.config.data import BY_FOLDER
from logitcache.data import columns, splits, tables
from logitcache.data.listing import Root
from logitcache.data.source import Contents, Entry
from logitcache.errors import ConfigError, some

MAX_BYTES = 1 << 20
_LABEL_FIELDS = ("cls", "cls2", "class", "label", "label.txt", "cls.txt", "class.txt", "label.cls", "labels.cls")
_MAIN_FIELDS = ("", "image", "img", "rgb", "input")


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
            raise ConfigError(
                f"The sample {sample} in {name} has several images ({some(sorted(fields))}). Call the one to learn "
                "from NAME.jpg or NAME.image.jpg."
            )
        for field, number in fields.items():
            if field != main:
                contents.splits[number] = splits.LEFT_OUT
                left_out.add(field)
    if left_out:
        contents.notes.facts.append(f"Each sample's further images are not used: {some(sorted(left_out))}.")


def read_labels(root: Root, contents: Contents, wanted: str | None) -> None:
    """Labels the images that have a file of their own name, and takes those files out of `other_files`."""
    if wanted == BY_FOLDER or not contents.other_files:
        return
    owners = {_first_dot(key)[0] for key in contents.keys} | {key.rpartition(".")[0] for key in contents.keys}
    files: dict[Entry, tuple[str, str]] = {}
    for file in contents.other_files:
        for sample, field in (file.key.rpartition(".")[::2], _first_dot(file.key)):
            if sample in owners and file.size <= MAX_BYTES and field in (*_LABEL_FIELDS, "json", wanted):
                files.setdefault(file, (sample, field))
    if not files:
        return
    records: dict[str, dict[str, Any]] = defaultdict(dict)
    found = root.read([file.key for file in files], [(file.offset, file.size) for file in files])
    for (sample, field), data in zip(files.values(), found):
        if field == "json":
            records[sample] = _json_fields(data or b"", wanted) | records[sample]
        else:
            text = (data or b"").decode("utf-8-sig", "surrogateescape").strip()
            records[sample][wanted if field == wanted else "label"] = None if text == "-1" else text
    table = tables.Table.of_records(root.name, list(records.values()))
    if wanted and not any(column.title == wanted for column in table.columns):
        return
    labels = columns.find_labels(table, wanted, contents.notes, guess=False)
    by_sample = dict(zip(records, labels.values))
    contents.labels = [by_sample.get(k.rpartition(".")[0], by_sample.get(_first_dot(k)[0])) for k in contents.keys]
    if labels.origin:
        endings = sorted({posixpath.splitext(file.key)[1] for file in files})
        contents.labelled_by = f"each image's {' or '.join(endings)} file"
        contents.other_files = [file for file in contents.other_files if file not in files]


def _json_fields(data: bytes, wanted: str | None) -> dict[str, Any]:
    """The fields that may be the label. A bare number or string is one."""
    try:
        content = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    if not isinstance(content, dict):
        return {"label": content} if isinstance(content, str | int) else {}
    return {
        key: None if value == "-1" else value
        for key, value in content.items()
        if key == wanted or (tables.plain_title(key) in tables.LABEL_TITLES and key != "tags")
    }
