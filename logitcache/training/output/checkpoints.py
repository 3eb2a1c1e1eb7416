"""Checkpoints: plain torch files, written atomically and named after their step and checksum."""

import contextlib
import io
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from logitcache import console, files, migrations
from logitcache.errors import LogitcacheError
from logitcache.training.defaults import AUTOMATIC

FORMAT = 2
_NAME = re.compile(r"(\d{6,})-step(\d+)-([0-9a-f]{16})\.pt")


class Checkpoints:
    """Each has a serial number, since steps start to count differently when the batch size changes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def paths(self) -> dict[int, Path]:
        matches = ((_NAME.fullmatch(path.name), path) for path in sorted(self.folder.glob("*.pt")))
        return dict(sorted((int(match[1]), path) for match, path in matches if match))

    def write(self, serial: int, state: dict[str, Any], keep: Collection[int]) -> None:
        """Then deletes all but the two newest and those in `keep`."""
        torch.save({"format": FORMAT, **state}, buffer := io.BytesIO())
        path = self.folder / f"{serial:06}-step{state['step']}-{files.checksum(buffer.getbuffer())}.pt"
        files.write_atomic(path, buffer.getbuffer())
        wanted = {path, *(p for n, p in self.paths().items() if n != serial and (n in keep or n == serial - 1))}
        for other in self.folder.glob("*.pt"):
            if _NAME.fullmatch(other.name) and other not in wanted:
                with contextlib.suppress(OSError):
                    other.unlink()

    def read(self, serial: int) -> dict[str, Any] | None:
        """None if it is gone or damaged."""
        path = self.paths().get(serial)
        data = path.read_bytes() if path else b""
        if not path or files.checksum(data) != path.stem[-16:]:
            return None
        state = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        if state["format"] > FORMAT:
            raise LogitcacheError(f"{path} has format {state['format']}, newer than this logitcache reads. Upgrade it.")
        state = state if state["format"] == FORMAT else migrations.checkpoint_of_format_1(state, AUTOMATIC)
        return migrations.checkpoint_of_decoding_1(state)

    def newest(self) -> dict[str, Any] | None:
        paths = self.paths()
        for serial in reversed(paths):
            if state := self.read(serial):
                return state
            console.warn(f"The checkpoint {paths[serial]} is damaged. Falling back to the one before.")
        if paths:
            raise LogitcacheError(
                f"Every checkpoint in {self.folder} is damaged. Restore one, or delete that folder to start again."
            )
        return None
