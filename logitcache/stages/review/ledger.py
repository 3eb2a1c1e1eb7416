"""The labels as they are on disk, whoever has written them."""

import contextlib
from collections.abc import Iterator, Mapping

import filelock

from logitcache import files
from logitcache.data.tables.label_file import UNUSABLE, LabelFile, Mark
from logitcache.errors import LogitcacheError, counted
from logitcache.remote.environment import spool_home
from logitcache.stages.review.subject import Subject


class Ledger:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._file = subject, LabelFile(subject.labels)
        self._photo_of = {file: n for n, own in enumerate(subject.files) for file in own}
        self._added: dict[str, Mark] = {}  # by this process, the latest last
        self._file.read()
        self._own = {photo: Mark(label) for photo, label in subject.own_labels.items()}
        self.marks = self._by_photo()
        """The list's, over the data's own labels."""
        self.notice = ""

    def sync(self) -> bool:
        """Takes in what another program has written. Returns whether it has."""
        if not self._file.is_stale():
            return False
        with self._locked():
            return self._sync()

    def change(self, marks: Mapping[int, Mark | None]) -> dict[int, Mark | None]:
        """Returns what the list had for these photos, once the change is on disk."""
        with self._locked():
            self._sync()
            before = self._write({file: mark for photo, mark in marks.items() for file in self._subject.files[photo]})
        self.notice = ""
        return {photo: before[self._subject.files[photo][0]] for photo in marks}

    def _sync(self) -> bool:
        """A spreadsheet that was opened earlier saves the list without the latest rows, so those are put back."""
        if not self._file.is_stale():
            return False
        listed, lost = self._file.read(), dict[str, Mark]()
        while self._added and next(reversed(self._added)) not in listed:
            lost.update([self._added.popitem()])
        self._added = {file: mark for file, mark in self._added.items() if file in listed}
        self.marks = self._by_photo()
        if lost:
            self._write(dict(reversed(lost.items())))
            self.notice = (
                f"Another program saved the list without the latest {counted(len(lost), 'label')}, now put back. "
                "To take a label out there, empty its cell."
            )
        return True

    def _write(self, marks: Mapping[str, Mark | None]) -> dict[str, Mark | None]:
        before = self._file.change(marks)
        for file, mark in marks.items():
            if not mark:
                self._added.pop(file, None)
            elif file in self._added or not before[file]:
                self._added[file] = mark
        self.marks = self._by_photo()
        return before

    def _by_photo(self) -> dict[int, Mark]:
        stated = ((file, mark) for file, mark in self._file.marks.items() if mark.label or mark.note == UNUSABLE)
        return self._own | {self._photo_of[file]: mark for file, mark in stated if file in self._photo_of}

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Against a second `review` of the same list."""
        try:
            with filelock.FileLock(spool_home() / "locks" / files.checksum(bytes(self._file.path)), timeout=10):
                yield
        except OSError as error:
            raise LogitcacheError(
                f"Cannot write {self._subject.labels}: {error.strerror or error}. Close it in other programs, or free "
                "some disk space."
            ) from error
