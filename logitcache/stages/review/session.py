"""Keeps the head's answers up to date with the labels, in the background, and says what the page shows."""

import functools
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from logitcache import console, files
from logitcache.config import name_lists
from logitcache.config.prompts import described_classes, names_text
from logitcache.data.class_names import canonical
from logitcache.data.tables.label_file import REVIEWED, UNUSABLE, Mark
from logitcache.errors import LogitcacheError
from logitcache.report.mistakes.intervals import wilson
from logitcache.stages.build.project import OTHER
from logitcache.stages.review import carrying_on, choosing
from logitcache.stages.review.head import Classes, Described, Head
from logitcache.stages.review.ledger import Ledger
from logitcache.stages.review.subject import Subject
from logitcache.training import logistic

GUESSES, FEWEST_TUNED = 3, 10


@dataclass(frozen=True)
class Sorting:
    """What one head says about all the photos."""

    names: list[str]
    guesses: np.ndarray  # [N, GUESSES]: places in `names`
    chances: np.ndarray
    queue: list[int]

    @functools.cached_property
    def classes(self) -> np.ndarray:
        """Each photo's, by name; empty while the head knows none."""
        return np.where(self.chances[:, 0] > 0, np.array(self.names or [""], object)[self.guesses[:, 0]], "")


@dataclass(frozen=True)
class Tuning:
    """What cross-validation has found."""

    penalty: float = logistic.UNTESTED_PENALTY
    temperature: float = 1.0
    answers: dict[int, tuple[str, float]] = field(default_factory=dict)  # by a head that had not seen the photo's label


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
        version, sorting, marks = self._version, self._sorting, self._ledger.marks
        sizes, listed = (
            Counter(self._classes_of(sorting, marks).tolist()),
            dict.fromkeys([*self._described, *sorting.names]),
        )
        return {
            "version": version,
            "fitting": self._sorter.asked != self._sorter.done,
            "testing": self._tuner.asked != self._tuner.done,
            "problem": problem,
            "notice": self._ledger.notice,
            "photos": len(self.subject.ids),
            "classes": [{"name": name, "photos": sizes[name]} for name in listed],
            "described": self._described,
            "views": {
                view: len(self._view(view, sorting, marks)) for view in ("doubts", "changed", "labelled", "unusable")
            },
            "other": self.subject.other or OTHER,
            "reads_text": self._head.reads_text,
            "moved": self._last_moved,
            "estimate": self._estimate(marks),
        }

    def photos(self, view: str, start: int, count: int) -> dict[str, Any]:
        sorting, marks = self._sorting, self._ledger.marks
        chosen = self._view(view, sorting, marks)

        def about(photo: int) -> dict[str, Any]:
            guesses = [
                (sorting.names[n], p) for n, p in zip(sorting.guesses[photo], sorting.chances[photo].tolist()) if p
            ]
            if view == "doubts" and (doubt := self._tuning.answers.get(photo)):
                guesses = [doubt]
            mark, key = marks.get(photo, Mark("")), self.subject.samples.keys[photo]
            was = self._first[photo] if guesses and self._first[photo] != guesses[0][0] else ""
            return {"id": self.subject.ids[photo], "key": key, **mark._asdict(), "guesses": guesses, "was": was}

        return {"total": len(chosen), "photos": [about(int(photo)) for photo in chosen[start : start + count]]}

    def outcome(self) -> dict[str, Any]:
        with self._lock:
            self._ledger.sync()
            (classes, labels), marks = self._now(), self._ledger.marks
            if classes.prompts:
                self._keep_names(dict(zip(classes.names, classes.prompts.descriptions)))
            commands = carrying_on.commands(self.subject, classes, marks, self._head.keeps_head)
        counts = {"labelled": len(labels), "unusable": len(marks) - len(labels)}
        return {"labels": str(self.subject.labels), **counts, "commands": commands}

    def _view(self, view: str, sorting: Sorting, marks: Mapping[int, Mark]) -> Any:
        if view == "queue":
            return [photo for photo in sorting.queue if photo not in marks]
        if view in ("labelled", "unusable"):
            return [photo for photo, mark in reversed(list(marks.items())) if bool(mark.label) == (view == "labelled")]
        if view == "doubts":
            answers = self._tuning.answers
            open_ = (photo for photo in answers if photo in marks and marks[photo].note not in (REVIEWED, UNUSABLE))
            doubted = [photo for photo in open_ if canonical(answers[photo][0]) != canonical(marks[photo].label)]
            return sorted(doubted, key=lambda photo: -answers[photo][1])
        is_marked = self._mask(marks)
        if view == "changed":
            changed = np.flatnonzero((sorting.classes != self._first) & (self._first != "") & ~is_marked)
            return changed[np.argsort(-self._moved_at[changed], kind="stable")]
        own = np.flatnonzero(self._classes_of(sorting, marks) == view.removeprefix("class:"))
        return own[np.argsort(sorting.chances[own, 0] + is_marked[own], kind="stable")]

    def _classes_of(self, sorting: Sorting, marks: Mapping[int, Mark]) -> np.ndarray:
        classes, spelt = sorting.classes.copy(), {canonical(name): name for name in sorting.names}
        names = {label: spelt.get(canonical(label), label) for label in {mark.label for mark in marks.values()}}
        classes[list(marks)] = [names[mark.label] for mark in marks.values()]
        return classes

    def _estimate(self, marks: Mapping[int, Mark]) -> dict[str, float] | None:
        """Of the head's accuracy on all the photos."""
        answers = self._tuning.answers
        sample = [n for n in choosing.fair_sample(self._mask(marks)).tolist() if n in answers and marks[n].label]
        if not sample:
            return None
        hits = sum(canonical(answers[n][0]) == canonical(marks[n].label) for n in sample)
        return dict(zip(("low", "high"), wilson(hits, len(sample))), hits=hits, photos=len(sample))

    def _mask(self, marks: Mapping[int, Mark]) -> np.ndarray:
        mask = np.zeros(len(self.subject.ids), bool)
        mask[list(marks)] = True
        return mask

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
        queue = choosing.queue(inputs.features, probabilities, self._mask(self._ledger.marks))
        return Sorting(classes.names, guesses.numpy(), chances.numpy(), queue)

    def _sort(self) -> None:
        sorting = self._sorted(*self._now())
        with self._lock:
            moved = (sorting.classes != self._sorting.classes) & ~self._mask(self._ledger.marks)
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
