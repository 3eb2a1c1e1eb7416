"""Takes the paths of the publisher's machine out of a cache. None of them is part of its identity."""

import posixpath
import re
from dataclasses import replace
from typing import Any

import numpy as np

from logitcache import public
from logitcache.cache.local import Local, RememberedPath
from logitcache.cache.manifest import Manifest
from logitcache.cache.segments import Segment
from logitcache.data.samples import Keys, Samples

_ABSOLUTE = re.compile(r"[/\\~]|[a-zA-Z]:[/\\]")


def manifest(stored: Manifest) -> Manifest:
    teachers = [info.model_copy(update={"name": public.name(info.name)}) for info in stored.teachers]
    return stored.model_copy(update={"teachers": teachers})


def local(stored: Local) -> Local:
    """What holds on any machine stays: URLs, the names of published teachers, and how the data is read."""

    def public(path: RememberedPath | None) -> RememberedPath | None:
        return path if path and path.is_url else None

    published = not any(teacher.place or teacher.prefix.startswith("py:") for teacher in stored.teachers)
    return stored.model_copy(
        update={
            "data": public(stored.data),
            "unlabelled": [path for path in stored.unlabelled if path.is_url],
            "image_root": public(stored.image_root),
            "roots": [],
            "teachers": stored.teachers if published else [],
            "teacher_settings": _without_paths(stored.teacher_settings),
            "epochs": 0,
            "finished": 0,
        }
    )


def sample_list(segment: Segment) -> tuple[Samples, dict[str, str]]:
    """A list may name its images by absolute paths. Those lose their common folder; images are found by content."""
    samples = segment.samples
    starts = np.concatenate([[0], samples.keys.ends[:-1]])
    text = np.pad(samples.keys.text, (0, 2))
    suspects = np.flatnonzero((text[starts] == ord("/")) | (text[starts + 1] == ord(":")))
    absolute = [
        key for key in (*(samples.keys[n] for n in suspects.tolist()), *segment.skipped) if _ABSOLUTE.match(key)
    ]
    if not absolute:
        return samples, segment.skipped
    common = posixpath.commonpath([posixpath.dirname(key).lstrip("/") for key in absolute])
    short = {key: key.lstrip("/").removeprefix(common).lstrip("/") for key in absolute}
    keys = Keys.of([short.get(key, key) for key in samples.keys])
    return replace(samples, keys=keys), {short.get(key, key): why for key, why in segment.skipped.items()}


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if isinstance(value, dict) or not _holds_path(value)
    }


def _holds_path(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_holds_path, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_ABSOLUTE.match(value) or value.startswith(("./", "../")))
