"""Keeps the head's answers up to date with the labels, in the background."""

import threading
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch

from logitcache import console, files
from logitcache.config import name_lists
from logitcache.config.prompts import described_classes, names_text
from logitcache.data.tables.label_file import Mark
from logitcache.errors import LogitcacheError
from logitcache.stages.build.project import OTHER
from logitcache.stages.review import carrying_on, choosing
from logitcache.stages.review.head import Classes, Described, Head
from logitcache.stages.review.ledger import Ledger
from logitcache.stages.review.standing import GUESSES, Sorting, Standing, Tuning, mask_of
from logitcache.stages.review.subject import Subject
from logitcache.training import logistic

FEWEST_TUNED = 10


class _Worker(threading.Thread):
    """Does its job again whenever it has been woken since the job last began."""

    def __init__(self, job: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self._job, self._woken = job, threading.Event()
        self.asked = self.done = 0
        self.error, self.is_ending = "", False

    def wake(self) -> None:
        self.asked += 1
        self._woken.set()

    def run(self) -> None:
        torch.set_num_threads(max(1, torch.get_num_threads() // 2))
        while self._woken.wait() and not self.is_ending:
            self._woken.clear()
            asked = self.asked
            try:
                with console.silenced():
                    self._job()
                self.error = ""
            except LogitcacheError as error:
                self.error = str(error)
            except Exception as error:  # labels are still saved, and the page must not wait for ever
                traceback.print_exc()
                self.error = f"The head could not be fitted: {error}"
            self.done = asked


class Session:
    def __init__(self, subject: Subject) -> None:
        self.subject, self._ledger, self._head = subject, Ledger(subject), Head(subject)
        self._described = self._head.first_described()
        self._tuning, self._lock, self._version = Tuning(), threading.RLock(), 0
        self._first = self._sorted(self._head.classes(self._described, ()), {}).classes
        if subject.names.is_file():
            self._described |= self._filled(described_classes(name_lists.read(subject.names), str(subject.names)))
        self._sorting = self._sorted(*self._now())
        self._moved_at, self._last_moved = np.zeros(len(subject.ids), np.int64), 0
        self._sorter, self._tuner = _Worker(self._sort), _Worker(self._tune)

    def __enter__(self) -> Self:
        self._sorter.start()
        self._tuner.start()
        self._tuner.wake()
        return self

    def __exit__(self, *_: object) -> None:
        for worker in (self._tuner, self._sorter):
            worker.is_ending = True
            worker.wake()
            worker.join()

    def mark(self, marks: Mapping[int, Mark | None]) -> dict[int, Mark | None]:
        """Returns what undoes it."""
        with self._lock:
            self._head.classes(self._described, {mark.label for mark in marks.values() if mark and mark.label})
            before = self._ledger.change(marks)
            self._changed()
        return before

    def describe(self, given: Mapping[str, Any]) -> Described:
        """Replaces the classes. Returns what undoes it."""
        described, before = described_classes({"names": given}, "the classes"), self._described
        if any(described.values()) or not self._now()[1]:  # or else the labels alone make the head
            described = self._filled(described)
        self._head.inputs(self._head.classes(described, self._labels(self._ledger.marks).values()))
        with self._lock:
            self._keep_names(described)
            self._described = described
            self._changed()
        return before

    def state(self) -> dict[str, Any]:
        problem = self._sorter.error or self._tuner.error
        try:
            with self._lock:
                if self._ledger.sync():
                    self._changed()
        except LogitcacheError as error:
            problem = str(error)
        version, standing = self._version, self._standing()
        sizes, listed = Counter(standing.classes().tolist()), dict.fromkeys([*self._described, *standing.sorting.names])
        return {
            "version": version,
            "fitting": self._sorter.asked != self._sorter.done,
            "testing": self._tuner.asked != self._tuner.done,
            "problem": problem,
            "notice": self._ledger.notice,
            "photos": len(self.subject.ids),
            "classes": [{"name": name, "photos": sizes[name]} for name in listed],
            "described": self._described,
            "views": {view: len(standing.listed(view)) for view in ("doubts", "changed", "labelled", "unusable")},
            "other": self.subject.other or OTHER,
            "reads_text": self._head.reads_text,
            "moved": self._last_moved,
            "estimate": standing.estimate(),
        }

    def photos(self, view: str, start: int, count: int) -> dict[str, Any]:
        standing, subject = self._standing(), self.subject
        chosen = standing.listed(view)
        photos = [
            {"id": subject.ids[photo], "key": subject.samples.keys[photo], **standing.about(photo, view)}
            for photo in map(int, chosen[start : start + count])
        ]
        return {"total": len(chosen), "photos": photos}

    def outcome(self) -> dict[str, Any]:
        with self._lock:
            self._ledger.sync()
            (classes, labels), marks = self._now(), self._ledger.marks
            if classes.prompts:
                self._keep_names(dict(zip(classes.names, classes.prompts.descriptions)))
            commands = carrying_on.commands(self.subject, classes, marks, self._head.keeps_head)
        counts = {"labelled": len(labels), "unusable": len(marks) - len(labels)}
        return {"labels": str(self.subject.labels), **counts, "commands": commands}

    def _standing(self) -> Standing:
        return Standing(self._sorting, self._tuning, self._ledger.marks, self._first, self._moved_at)

    @staticmethod
    def _labels(marks: Mapping[int, Mark]) -> dict[int, str]:
        return {photo: marks[photo].label for photo in sorted(marks) if marks[photo].label}

    def _now(self) -> tuple[Classes, dict[int, str]]:
        labels = self._labels(self._ledger.marks)
        return self._head.classes(self._described, set(labels.values())), labels

    def _filled(self, described: Described) -> dict[str, list[str]]:
        """A class with no description is described by its name."""
        other = self.subject.other or OTHER
        return {name: (own or [name] * (name != other)) * self._head.reads_text for name, own in described.items()}

    def _keep_names(self, described: Described) -> None:
        real = {name: own for name, own in described.items() if own or name != (self.subject.other or OTHER)}
        if any(real.values()):
            files.write_atomic(self.subject.names, names_text(real).encode())
        elif any(self._described.values()):  # the first description has been undone
            self.subject.names.unlink(missing_ok=True)

    def _changed(self) -> None:
        self._version += 1
        self._sorter.wake()
        self._tuner.wake()

    def _sorted(self, classes: Classes, labels: dict[int, str]) -> Sorting:
        inputs, tuning = self._head.inputs(classes), self._tuning if labels else Tuning()
        probabilities = inputs.probabilities(labels, tuning.penalty, tuning.temperature)
        chances, guesses = probabilities.topk(min(GUESSES, probabilities.shape[1]))
        queue = choosing.queue(inputs.features, probabilities, mask_of(self._ledger.marks, len(probabilities)))
        return Sorting(classes.names, guesses.numpy(), chances.numpy(), queue)

    def _sort(self) -> None:
        sorting = self._sorted(*self._now())
        with self._lock:
            moved = (sorting.classes != self._sorting.classes) & ~mask_of(self._ledger.marks, len(self._first))
            self._sorting, self._version = sorting, self._version + 1
            self._moved_at[moved], self._last_moved = self._version, int(moved.sum())

    def _tune(self) -> None:
        classes, labels = self._now()
        tuning, before = Tuning(), self._tuning
        if len(labels) >= FEWEST_TUNED:
            inputs, photos = self._head.inputs(classes), list(labels)
            fit = logistic.fit(inputs.problem(labels), seed=0)
            chances, places = (fit.held_out_logits / fit.temperature).softmax(1).max(1)
            said = zip((classes.names[n] for n in places.tolist()), chances.tolist())
            # A class's only photo is not held out, since no head could get it right without its label.
            missed = dict.fromkeys(photos if len(photos) <= logistic.ENOUGH_HELD_OUT else (), ("", 0.0))
            answers = missed | dict(zip((photos[n] for n in fit.held_out.tolist()), said))
            tuning = Tuning(fit.penalty, fit.temperature, answers)
        with self._lock:
            self._tuning, self._version = tuning, self._version + 1
        if tuning.penalty != before.penalty or not 0.8 < tuning.temperature / before.temperature < 1.25:
            self._sorter.wake()
