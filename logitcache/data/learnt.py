"""The images that a model has learnt from, so that no score counts them."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from logitcache import console, files
from logitcache.data import copies
from logitcache.data.copies import Looks
from logitcache.data.listing import Root
from logitcache.data.samples import Samples
from logitcache.errors import ConfigError, some

NAME = "learnt.npz"  # in a run's folder and not in its model's, since signatures tell a little of each picture
MOST_IN_A_NOTE = 8192
ALL = 2**64 - 1
STRAYS = 0.01  # a share of learnt images up to this is a few copies, and no sign of the training set


@dataclass(frozen=True)
class Learnt:
    hashes: np.ndarray  # sorted
    looks: Looks
    bound: int = ALL  # hashes above this are not listed. Since hashes are random, so is that part of the images
    validates: bool = False  # the run was asked to validate on exactly these, so that training score may be repeated

    @classmethod
    def of(cls, samples: Samples, roots: Sequence[Root]) -> Self:
        return cls(np.unique(samples.rows["hash"]), Looks.of(samples, roots))

    @classmethod
    def of_models(cls, notes: Sequence[Mapping[str, Any]]) -> "Learnt | None":
        """What any of the models with these notes has learnt from. None if none of them says."""
        known = [cls._of_note(each["learnt"]) for each in notes if each.get("learnt")]
        if not known:
            return None
        return replace(sum(known[1:], known[0]), validates=all(each.get("validated_on_training_set") for each in notes))

    @classmethod
    def _of_note(cls, note: dict[str, Any]) -> Self:
        run = Path(note["run"], NAME) if "run" in note else None
        if run and run.is_file() and files.file_checksum(run) == note.get("whole"):
            return cls.read(run)
        hashes = np.frombuffer(base64.b64decode(note["hashes"]), "<u8")
        return cls(hashes, Looks(np.zeros((0, copies.WIDTH)), np.zeros(0)), int(note["bound"], 16))

    @classmethod
    def read(cls, path: Path) -> Self:
        with np.load(path) as stored:
            return cls(stored["hashes"], Looks(stored["signatures"], stored["usual"]), int(stored["bound"]))

    def __add__(self, other: "Learnt") -> "Learnt":
        new = ~np.isin(_ids(other.looks), _ids(self.looks))
        looks = Looks(
            np.concatenate([self.looks.signatures, other.looks.signatures[new]]),
            np.concatenate([self.looks.usual, other.looks.usual[new]]),
        )
        return Learnt(np.union1d(self.hashes, other.hashes), looks, min(self.bound, other.bound))

    def stored(self) -> tuple[bytes, dict[str, Any]]:
        """The whole, as the file for a run's folder; and the note that goes wherever the model does."""
        looks = {"signatures": self.looks.signatures.astype("<f2"), "usual": self.looks.usual.astype("<f4")}
        np.savez(whole := io.BytesIO(), hashes=self.hashes, bound=np.uint64(self.bound), **looks)  # type: ignore[arg-type]
        listed = self.hashes[:MOST_IN_A_NOTE]
        bound = min(self.bound, int(listed[-1]) if len(listed) < len(self.hashes) else ALL)
        text = base64.b64encode(listed.astype("<u8").tobytes()).decode()
        return whole.getvalue(), {"hashes": text, "bound": f"{bound:x}", "whole": files.checksum(whole.getvalue())}

    def is_exactly(self, samples: Samples) -> bool:
        return np.array_equal(np.unique(samples.rows["hash"]), self.hashes)

    def holds(self, samples: Samples, roots: Sequence[Root]) -> np.ndarray:
        """A mask of the samples that were learnt from, are near copies of such, or may well be."""
        hashes = samples.rows["hash"]
        found, is_listed = np.isin(hashes, self.hashes), hashes <= np.uint64(self.bound)
        if found[is_listed].sum() > STRAYS * is_listed.sum():
            found |= ~is_listed
        if len(self.looks.usual) and copies.can_compare(rest := samples.take(~found)):
            near = self.looks.near(copies.signatures(rest, roots), copies.CERTAIN)
            found[~found] = np.concatenate([part.any(1) for part in near])
        return found


def _ids(looks: Looks) -> np.ndarray:
    return np.ascontiguousarray(looks.signatures.astype("<f2")).view(f"V{2 * copies.WIDTH}")[:, 0]


def unseen(samples: Samples, roots: Sequence[Root], learnt: Learnt | None, who: str) -> Samples:
    """The samples that a score may count. It raises if that leaves none, or none with a label."""
    if learnt and learnt.validates and learnt.is_exactly(samples):
        console.say("The run validates on its training set, which this is, so every score is a training score.")
        return samples
    if learnt is None or not (found := learnt.holds(samples, roots)).any():
        return samples
    scored = samples.rows["label"] >= 0
    if found[scored if scored.any() else slice(None)].all():
        raise OnlyLearntImages(
            f"A score would flatter: {who} learnt from all {len(samples):,} of these images, or from copies of them. "
            "Give other images. For the training score: --set score_learnt=true"
        )
    examples = some([samples.keys[n] for n in np.flatnonzero(found)[:3].tolist()])
    console.say(
        f"Leaving {found.sum():,} of {len(samples):,} images out of the score, such as {examples}: "
        f"{who} learnt from them, or from copies of them."
    )
    return samples.take(~found)


class OnlyLearntImages(ConfigError):
    """No image is left to score on."""
