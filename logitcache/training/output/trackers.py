"""Copies the log's figures to TensorBoard or Weights & Biases."""

import importlib
import sys
import uuid
from pathlib import Path
from typing import Any

from logitcache import files
from logitcache.errors import LogitcacheError, missing_extra, without_secrets


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise missing_extra(name, f"Logging to {name}") from None


class Trackers:
    def __init__(self, names: tuple[str, ...], folder: Path, settings: dict[str, Any], step: int) -> None:
        self._board: Any = None
        self._wandb: Any = None
        if "tensorboard" in names:
            _imported("tensorboard")
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)
        if "wandb" in names:
            wandb = _imported("wandb")
            if not (marker := folder / "wandb-id").exists():  # so that a resumed run stays one run
                files.write_atomic(marker, uuid.uuid4().hex.encode())
            # wandb's description of the machine has the command line, and so any signature in it.
            own = {"x_disable_meta": True} if any(without_secrets(word) != word for word in sys.argv) else None
            try:
                self._wandb = wandb.init(
                    dir=folder.absolute(),  # wandb's service keeps the working folder of the process's first run
                    id=marker.read_text(),
                    name=folder.name,
                    config=settings,
                    resume="allow",
                    settings=own,
                )
            except wandb.Error as error:
                raise LogitcacheError(f"wandb cannot start: {error} Log in, or set WANDB_MODE=offline.") from error

    def log(self, line: dict[str, Any]) -> None:
        line = line | {f"losses/{name}": value for name, value in line.get("losses", {}).items()}
        figures = {f"{line['event']}/{k}": v for k, v in line.items() if isinstance(v, int | float) and k != "step"}
        for name, value in figures.items() if self._board else ():
            self._board.add_scalar(name, value, line["step"])
        if self._wandb:
            self._wandb.log(figures, step=line["step"])

    def close(self) -> None:
        if self._board:
            self._board.close()
        if self._wandb:
            self._wandb.finish()
