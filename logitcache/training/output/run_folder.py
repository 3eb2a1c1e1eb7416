"""A run's folder and its state: log, checkpoints and the best model. Only rank 0 writes."""

import contextlib
import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, Unpack

from torch import Tensor

from logitcache import console, files
from logitcache.config.presets import RUN_SETTINGS
from logitcache.config.training import OutputConfig
from logitcache.data import learnt
from logitcache.data.learnt import Learnt
from logitcache.errors import ConfigError, LogitcacheError
from logitcache.models import loading
from logitcache.models.formats import timm_folder as model_folder
from logitcache.models.model import Model
from logitcache.models.notes import ModelNotes
from logitcache.outputs import RunFiles
from logitcache.runtime.ranks import World
from logitcache.text import read_yaml, yaml_text
from logitcache.training.output import lock
from logitcache.training.output.checkpoints import Checkpoints
from logitcache.training.output.trackers import Trackers

LOG = "log.jsonl"
MODEL = "model"
LUCK = 1.5  # standard errors


def output_folder(command: str, spec: Any, config: OutputConfig) -> Path:
    return config.output or Path("runs", f"{command}-{loading.short_name(spec)}")


class RunFolder:
    def __init__(self, path: Path, config: OutputConfig, world: World) -> None:
        self.path = path
        self.config = config
        self.eval_metric = config.eval_metric
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.resumed = self.checkpoints.newest()
        """The checkpoint to go on from, until the run has loaded it."""
        state = self.resumed or {}
        self.serial: int = state.get("serial", 0)
        self.ranking: list[dict[str, Any]] = state.get("ranking", [])  # the best epochs, best first
        self.floor: float | None = state.get("floor")  # the score of epoch 0, where there is one
        self.has_begun = False
        self.files = RunFiles(path)
        self._world = world
        self._was_complete = bool(state) and (
            state.get("was_complete", False) or state["step"] >= state["epochs"] * state["epoch_steps"]
        )
        self._earlier_seconds: float = state.get("seconds", 0.0)
        self._started = self._saved_at = time.monotonic()
        self._trackers: Trackers | None = None

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path, config: OutputConfig, world: World) -> Iterator[Self]:
        """Holds the folder for this job alone."""
        folder = None
        with lock.claimed(path, world, lambda: bool(folder and folder.has_begun)):
            folder = cls(path, config, world)
            folder._refuse_foreign_files()
            try:
                yield folder
            finally:
                if folder._trackers:
                    folder._trackers.close()

    @property
    def seconds(self) -> float:
        """Spent on this run, over all its starts."""
        return self._earlier_seconds + time.monotonic() - self._started

    @property
    def checkpoint_is_due(self) -> bool:
        return time.monotonic() - self._saved_at > self.config.checkpoint_seconds

    def last_settings(self) -> dict[str, Any]:
        """Those of the run's last start, if they are still there."""
        path = self.path / RUN_SETTINGS
        sections = read_yaml(path) if path.is_file() else None
        return next(iter(sections.values())) if isinstance(sections, dict) and sections else {}

    def learnt_so_far(self) -> Learnt | None:
        path = self.path / learnt.NAME
        return Learnt.read(path) if self.resumed and path.is_file() and self.files.is_ours(path) else None

    def start(self, own: dict[str, Any], settings: dict[str, Any], notes: ModelNotes, images: Learnt) -> None:
        """`own` goes into every checkpoint, and `notes` beside every model. `images` are those that it learns from."""
        whole, note = images.stored()
        self._own, self._notes = own, notes | {"learnt": note}
        self._world.wait()  # every rank has read what rank 0 is about to change
        if self._world.leads:
            resumed = self.resumed or {}
            self._trackers = Trackers(self.config.trackers, self.path, settings, resumed.get("step", 0))
            files.sweep_partials(self.path, time.time())
            self.files.write(self.path / RUN_SETTINGS, yaml_text(settings).encode())
            self.files.write(self.path / learnt.NAME, whole)
            with open(self.path / LOG, "ab") as log:  # lines after the checkpoint will be written again
                log.truncate(min(resumed.get("log_bytes", 0), log.tell()))
        self.has_begun = True
        self._started = self._saved_at = time.monotonic()

    def log(self, line: dict[str, Any]) -> None:
        if self._trackers:  # rank 0 alone has them
            self._trackers.log(line)
            finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
            with open(self.path / LOG, "a") as log:
                print(json.dumps(finite | {"seconds": round(self.seconds, 2)}), file=log)

    def rank_epoch(self, epoch: int, scores: dict[str, Any] | None, agreement: float | None, images: int = 0) -> bool:
        """Enters the epoch that the next checkpoint ends, and says if it is the best. With no scores, the last one is.

        `agreement` is that on the training views. An epoch that beats the floor and is given the number of `images`
        that scored it comes before any other whose lead may be luck.
        """
        entry = {"epoch": epoch, "serial": self.serial + 1, "scores": scores, "agreement": agreement}

        metric = "agreement" if "agreement" in (scores or {}) else self.eval_metric
        if scores and not epoch:
            self.floor = scores[metric]
        if scores and images and metric != "loss" and scores[metric] > (self.floor or 0):
            entry["allowance"] = LUCK * math.sqrt(scores[metric] * max(100 - scores[metric], 0) / images)

        def badness(entry: dict[str, Any]) -> tuple[float, bool]:
            """Of equals, the floor comes first, and then the latest epoch."""
            value = entry["scores"][metric] * (1 if metric == "loss" else -1) if entry["scores"] else math.inf
            return math.inf if math.isnan(value) else value - entry.get("allowance", 0), entry["epoch"] > 0

        for earlier in self.ranking:  # the last epoch of a run that has since been made longer
            earlier.pop("allowance", None)
        self.ranking = sorted([entry, *self.ranking], key=badness)[: self.config.keep_best if scores else 1]
        return self.ranking[0] is entry

    def save(self, state: dict[str, Any]) -> None:
        self.serial += 1
        if self._world.leads:
            own = {**self._own, "serial": self.serial, "ranking": self.ranking, "seconds": self.seconds}
            own |= {
                "log_bytes": os.path.getsize(self.path / LOG),
                "was_complete": self._was_complete,
                "floor": self.floor,
            }
            self.checkpoints.write(self.serial, state | own, [entry["serial"] for entry in self.ranking])
        self._saved_at = time.monotonic()

    def export(self, model: Model, weights: dict[str, Tensor], name: str = MODEL, **own: Unpack[ModelNotes]) -> None:
        """As the best epoch's model. `own` notes replace the run's, and a transform may give the model its own."""
        if self._world.leads:
            best = self.ranking[0]
            notes = self._notes | {"epoch": best["epoch"], "scores": best["scores"]} | own | model.notes
            if (scores := notes["scores"]) and "agreement" in scores:
                notes |= {"agreement": scores["agreement"], "scores": None}
            model_folder.write(model, weights, self.path / name, notes, self.files)

    def withdraw_model(self) -> None:
        """Of a run that has diverged. The best epoch so far stays in its checkpoint."""
        if self._world.leads and not self._was_complete:
            self.files.remove(self.path / MODEL)

    def best_weights(self) -> tuple[dict[str, Tensor], dict[str, Tensor] | None]:
        """The best epoch's, on every rank: as they were trained, and as they were exported if that differs."""
        found = self._read_best() if self._world.leads else None
        self.ranking, found = self._world.broadcast((self.ranking, found))
        if found is None:
            raise LogitcacheError(f"The best checkpoints in {self.path} are damaged. Train for one more epoch.")
        return found

    def _read_best(self) -> tuple[dict[str, Tensor], dict[str, Tensor] | None] | None:
        while self.ranking:
            if state := self.checkpoints.read(self.ranking[0]["serial"]):
                return state.get("model_ema") or state["model"], state.get("exported")
            epoch = self.ranking.pop(0)["epoch"]
            console.warn(f"The checkpoint of the best epoch ({epoch}) is damaged. Using the next best.")
        return None

    def _refuse_foreign_files(self) -> None:
        if self.resumed:
            return
        is_run = self.files.marks.exists() or _is_our_log(self.path / LOG)
        if is_run and (self.path / MODEL).exists():
            raise ConfigError(
                f"{self.path} holds a finished model and no checkpoint to go on from, so a run there would overwrite "
                f"it. Give another --output, or delete {self.path / MODEL}."
            )
        for path in (self.path / LOG, self.path / RUN_SETTINGS, self.path / learnt.NAME, *self.path.glob(f"{MODEL}*")):
            if path.exists() and not is_run:
                raise ConfigError(f"{path} exists and is not part of a run. Give another --output.")


def _is_our_log(path: Path) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as log:
        return log.readline(100).startswith(b'{"event": "train", "step": ')
    return False
