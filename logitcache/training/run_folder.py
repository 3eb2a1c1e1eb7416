"""A run's folder and its state: log, checkpoints and the best model. Only rank 0 writes."""

import json
import math
import os
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from logitcache import console, files
from logitcache.config.training import TrainerConfig
from logitcache.errors import ConfigError, LogitcacheError
from logitcache.models import folder as model_folder
from logitcache.models.model import Model
from logitcache.runtime.ranks import World
from logitcache.text import yaml_text
from logitcache.training.checkpoints import Checkpoints
from logitcache.training.trackers import Trackers
from logitcache.training.validation import Scores

LOG = "log.jsonl"


class RunFolder:
    def __init__(self, path: Path, config: TrainerConfig, world: World) -> None:
        self.path, self.config, self.world = path, config, world
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.resumed = self.checkpoints.newest()
        state = self.resumed or {}
        self.serial: int = state.get("serial", 0)
        self.ranking: list[dict[str, Any]] = state.get("ranking", [])  # the best epochs, best first
        self._log_bytes: int = state.get("log_bytes", 0)
        self._started = time.monotonic() - state.get("seconds", 0.0)
        self.saved_at = time.monotonic()
        self._trackers: Trackers | None = None

    @property
    def seconds(self) -> float:
        """Spent on this run, over all its starts."""
        return time.monotonic() - self._started

    def start(self, identity: dict[str, Any], settings: dict[str, Any], model: Model, notes: dict[str, Any]) -> None:
        """`identity` is what must not change while a run is resumed."""
        self._identity, self._model, self._notes = identity, model, notes
        saved = self.resumed["identity"] if self.resumed else identity
        if changes := [f"\n  {k}: was {saved[k]}, now {v}" for k, v in identity.items() if saved.get(k, v) != v]:
            raise ConfigError(
                f"{self.path} holds a run with other settings or data:{''.join(changes)}\n"
                "Give the same ones to resume it, or another --output for a new run."
            )
        for path in (self.path / "model", self.path / "config.yaml"):
            if not self.resumed and path.exists() and not (self.path / LOG).exists():
                raise ConfigError(f"{path} exists and is not part of a run. Give another --output.")
        self.world.wait()  # every rank has read what rank 0 is about to change
        if self.world.leads:
            self.path.mkdir(parents=True, exist_ok=True)
            files.sweep_partials(self.path, time.time())
            with open(self.path / LOG, "ab") as log:  # lines after the checkpoint will be written again
                log.truncate(min(self._log_bytes, log.tell()))
            files.write_atomic(self.path / "config.yaml", yaml_text(settings).encode())
            self._trackers = Trackers(self.config.trackers, self.path, settings, (self.resumed or {}).get("step", 0))

    def close(self) -> None:
        if self._trackers:
            self._trackers.close()

    def log(self, line: dict[str, Any]) -> None:
        if self._trackers:  # rank 0 alone has them
            self._trackers.log(line)
            finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
            with open(self.path / LOG, "a") as log:
                print(json.dumps(finite | {"seconds": round(self.seconds, 2)}), file=log)

    def rank_epoch(self, epoch: int, scores: Scores | None) -> bool:
        """Enters the epoch that the next checkpoint ends. Is it the best? With no scores, the last one is."""
        entry = {"epoch": epoch, "serial": self.serial + 1, "scores": asdict(scores) if scores else None}
        metric = self.config.eval_metric

        def badness(entry: dict[str, Any]) -> float:
            value = entry["scores"][metric] * (1 if metric == "loss" else -1) if entry["scores"] else math.inf
            return math.inf if math.isnan(value) else value

        self.ranking = sorted([entry, *self.ranking], key=badness)[: self.config.keep_best if scores else 1]
        return self.ranking[0] is entry

    def save(self, state: dict[str, Any]) -> None:
        self.serial += 1
        if self.world.leads:
            own = {"serial": self.serial, "identity": self._identity, "ranking": self.ranking, "seconds": self.seconds}
            own["log_bytes"] = os.path.getsize(self.path / LOG)
            self.checkpoints.write(self.serial, state | own, [entry["serial"] for entry in self.ranking])
        self.saved_at = time.monotonic()

    def export(self, weights: dict[str, Tensor]) -> None:
        if self.world.leads:
            best = self.ranking[0]
            notes = {**self._notes, "epoch": best["epoch"], "scores": best["scores"]}
            model_folder.write(self._model, weights, self.path / "model", notes)

    def export_other(self, name: str, model: Model, scores: Scores | None, notes: dict[str, Any]) -> None:
        if self.world.leads:
            notes = {**self._notes, **notes, "epoch": self.ranking[0]["epoch"], "scores": scores and asdict(scores)}
            model_folder.write(model, model.module.state_dict(), self.path / name, notes)

    def export_best(self) -> dict[str, Tensor]:
        """From its checkpoint, so that the folder is right whatever an earlier start left in it.

        Returns its weights as they were trained.
        """
        trained = self._export_best() if self.world.leads else {}
        self.ranking, trained = self.world.broadcast((self.ranking, trained))
        return trained

    def _export_best(self) -> dict[str, Tensor]:
        while self.ranking:
            if state := self.checkpoints.read(self.ranking[0]["serial"]):
                trained = state.get("model_ema") or state["model"]
                self.export(state.get("exported", trained))
                return trained
            console.warn(
                f"The checkpoint of the best epoch ({self.ranking.pop(0)['epoch']}) is damaged. Using the next best."
            )
        raise LogitcacheError(f"The best checkpoints in {self.path} are damaged. Train for one more epoch.")
