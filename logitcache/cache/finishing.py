"""What a job that has written shards leaves behind."""

import contextlib
import time
from pathlib import Path

from logitcache import console, files
from logitcache.cache import inventory, uploads, writer
from logitcache.cache.grid import Grid
from logitcache.cache.local import Local
from logitcache.data.index import MEMO
from logitcache.errors import some


def tidy(store: Grid, local: Local, alone: bool) -> None:
    """Takes scratch files away, and notes the epochs as finished once all are."""
    for cell in writer.journalled(store):
        if cell in store.shards:
            writer.drop_journals(store, cell)
    if isinstance(store.folder, Path):
        files.sweep_partials(store.folder, time.time() - 600)
    if not alone and local.epochs > local.finished and not any(map(store.lacking, range(local.epochs))):
        uploads.drop_broken(store, local, list(store.shards))  # another part may have died within an upload
    lacking = [epoch for epoch in range(local.epochs) if store.lacking(epoch)]
    if alone or (local.epochs and not lacking):  # other jobs may still be reading the slices
        files.remove_tree(store.folder / MEMO)
    if lacking:
        console.say(f"This part is done. Epochs {some(lacking)} wait for the other parts.")
    elif local.epochs > local.finished:
        with contextlib.suppress(OSError):
            local.model_copy(update={"finished": local.epochs}).write(store.folder)
    inventory.update(store.folder)
