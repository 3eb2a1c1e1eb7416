"""An archive at a URL that is copied to the spool, and read there as a local one."""

import os
import posixpath
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from logitcache import console
from logitcache.config.data import DataConfig
from logitcache.data.source import Contents, Entry, Source, Stat, open_source
from logitcache.errors import ConfigError
from logitcache.remote import client, environment, spool
from logitcache.remote.url import Url

_READ_IN_PLACE = (".tar", ".zip", ".arrow")
_THRASHING = 3  # fetches of one file by one process
_in_use: weakref.WeakSet["Spooled"] = weakref.WeakSet()


def room_for(url: Url) -> int:
    """Other kinds are unpacked beside their copy. Images hardly compress, so that is about as much again."""
    return (url.stat().size or 0) * (1 if url.name.lower().endswith(_READ_IN_PLACE) else 2)


def room_in_use(without: Sequence[Url]) -> int:
    return sum(map(room_for, {source.url for source in _in_use}.difference(without)))


class Spooled:
    def __init__(self, url: Url) -> None:
        self.url = url
        self._file = spool.entry("data", url, room_for(url)) / posixpath.basename(url.name)  # it may hold %2F
        self._local: Source | None = None
        self._fetches = 0
        if not url.stat().version:  # so nothing says that an earlier copy is still right
            spool.drop(self._file.parent)

    @property
    def is_prepared(self) -> bool:
        return spool.has(self._file)

    def prepare(self) -> None:
        if spool.fetch(self._file, self._download):
            self._local = None
            self._fetches += 1
            if self._fetches == _THRASHING:
                console.warn(f"{self.url} keeps being evicted from the spool. Raise {environment.SPOOL_MB}.")

    def list(self, settings: DataConfig) -> Contents:
        while True:
            try:
                contents = self._source().list(settings)
                break
            except FileNotFoundError:
                self._local = None
            except ConfigError as error:
                if self.url.stat().size is None:  # the copy may have been cut short unnoticed
                    spool.drop(self._file.parent)
                error.args = (self._renamed(str(error)),)
                raise
        contents.notes.facts = [self._renamed(fact) for fact in contents.notes.facts]
        contents.notes.warnings = [self._renamed(warning) for warning in contents.notes.warnings]
        if (size := spool.size_of(self._file.parent)) > spool.bound():
            spool.drop(self._file.parent)
            raise spool.too_small(f"{self.url} must be fetched whole and unpacked.", size)
        if size > room_for(self.url):
            spool.trim()
        _in_use.add(self)
        return contents

    def stat(self, entries: Sequence[Entry]) -> Iterable[Stat]:
        version = self._file.parent.name if self.url.stat().version else None
        return [Stat(entry.size or None, version) for entry in entries]

    def read(self, entries: Sequence[Entry]) -> Iterator[bytes | None]:
        done = 0
        while done < len(entries):
            source = self._source()
            try:
                for data in source.read(entries[done:]):
                    done += 1
                    yield data
            except FileNotFoundError:  # evicted just now
                self._local = None

    def _source(self) -> Source:
        self.prepare()
        while (local := self._local or open_source(self._file)) is None:
            self.prepare()
        self._local = local
        return local

    def _download(self, path: Path) -> None:
        try:
            client.download(self.url, path)
        except FileNotFoundError:
            raise ConfigError(f"{self.url} has gone since this command opened it. Restore it.") from None

    def _renamed(self, message: str) -> str:
        return message.replace(os.fspath(self._file), str(self.url))
