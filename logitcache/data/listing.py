"""The images of one source that a command uses, and the way to their bytes."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from logitcache.config.clips import DECODING, Decoding
from logitcache.data.source import NO_SPAN, Entry, Source, Span, Stat
from logitcache.data.tags import Label
from logitcache.errors import LogitcacheError
from logitcache.remote.url import Url

RETRY_SECONDS = (0.1, 0.5, 2.0)

PixelRange = tuple[float, float]


@dataclass(frozen=True)
class Root:
    """A source as one origin of a sample list."""

    source: Source
    path: str | None  # of the folder or file that holds the images, or its URL; None for a Python object
    prefix: str = ""  # stands before the source's own keys, to tell several files apart
    pixel_range: PixelRange | None = None
    modality: str = "image"
    clip_decoding: Decoding = DECODING

    @classmethod
    def of(cls, source: Source, data: Any) -> Self:
        if isinstance(data, Url):
            return cls(source, str(data))
        return cls(source, os.path.abspath(data) if isinstance(data, Path) else None)

    @property
    def name(self) -> str:
        return self.path or str(self.source)

    @property
    def is_at_url(self) -> bool:
        return "://" in (self.path or "")

    @property
    def is_distant(self) -> bool:
        """Whether each read waits for a server. Such a source also has `request(entry)`, which starts one."""
        return getattr(self.source, "is_distant", False)

    def requested(self, keys: Sequence[str], spans: Sequence[Span]) -> Self:
        """A root that gives each of these images once, and whose requests for all of them are under way."""
        waiting: Any = _Requested(self.source, self._entries(keys, spans))
        return replace(self, source=waiting)

    def addresses(self, keys: Iterable[str]) -> list[str]:
        """Names that are the same whichever folder, list or pattern led to an image."""
        base = os.path.realpath(self.path) if self.path else str(hash(self.source))
        paths = (os.path.join(base, key.removeprefix(self.prefix)) for key in keys)
        return [os.path.normpath(path) if "./" in path else path for path in paths]

    def stat(self, keys: Sequence[str], spans: Sequence[Span]) -> list[Stat]:
        return list(self.source.stat(self._entries(keys, spans)))

    def read(self, keys: Sequence[str], spans: Sequence[Span]) -> Iterator[bytes | None]:
        """Each image's bytes, or None if it is gone. Other I/O errors may pass, so they are retried, never skipped."""
        entries = self._entries(keys, spans)
        done = 0
        failures = 0
        while done < len(entries):
            try:
                for data in self.source.read(entries[done:]):
                    done += 1
                    failures = 0
                    yield data
                assert done == len(entries), f"{type(self.source).__name__}.read must give one item for each entry"
            except FileNotFoundError:
                done += 1
                yield None
            except OSError as error:
                if failures == len(RETRY_SECONDS) or isinstance(error, PermissionError):
                    where = os.path.join(self.name, entries[done].key)
                    raise LogitcacheError(f"Cannot read {where}: {error.strerror}. Fix that and run again.") from error
                time.sleep(RETRY_SECONDS[failures])
                failures += 1

    def _entries(self, keys: Sequence[str], spans: Sequence[Span]) -> list[Entry]:
        return [Entry(key.removeprefix(self.prefix), *span) for key, span in zip(keys, spans)]


class _Requested:
    def __init__(self, source: Any, entries: Sequence[Entry]) -> None:
        self._source = source
        self._answers = {entry.key: source.request(entry) for entry in {e.key: e for e in entries}.values()}

    def read(self, entries: Sequence[Entry]) -> Iterator[bytes | None]:
        return ((self._answers.pop(entry.key, None) or self._source.request(entry))() for entry in entries)


@dataclass
class Listing:
    root: Root
    keys: list[str] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    ignored: Counter[str] = field(default_factory=Counter)  # other files, by extension
    # The data set's own numbering of its classes, such as a ClassLabel's names. None if it states none.
    class_order: list[str] | None = None
    labelled_by: str = ""  # the column or file that gave the labels, if one did

    def add(self, key: str, label: Label, span: Span = NO_SPAN) -> None:
        self.keys.append(key)
        self.labels.append(label)
        self.spans.append(span)

    def places(self) -> list[tuple[str, Span]]:
        """Where each image lies, whichever folder, list or pattern led to it."""
        return list(zip(self.root.addresses(self.keys), self.spans))

    def take(self, numbers: Sequence[int]) -> Self:
        return replace(
            self,
            keys=[self.keys[n] for n in numbers],
            labels=[self.labels[n] for n in numbers],
            spans=[self.spans[n] for n in numbers],
        )


def by_extension(files: Iterable[Entry]) -> Counter[str]:
    return Counter(os.path.splitext(file.key)[1].lower() or "no extension" for file in files)


@dataclass
class Found:
    """One part of DATA."""

    listings: list[Listing]
    has_validation: bool = False
