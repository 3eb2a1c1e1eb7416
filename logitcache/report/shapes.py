"""The table and the plot of a run that exports several models."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from logitcache.outputs import RunFiles
from logitcache.report import markup
from logitcache.text import write_rows
from logitcache.training.outcome import Shape


def write(shapes: Sequence[Shape]) -> None:
    if len(shapes) < 2:
        return
    folder = Path(shapes[0].model).parent
    key, title = ("top1", "Top-1") if shapes[0].map is None else ("map", "mAP")
    rows = [(Path(shape.model).name, shape.parameters, shape.macs, getattr(shape, key)) for shape in shapes]
    with tempfile.TemporaryDirectory(prefix="logitcache-") as scratch:
        write_rows(table := Path(scratch, "models.csv"), ["model", "parameters", "macs", key], rows)
        RunFiles(folder).write(folder / table.name, table.read_bytes())
    if points := [(macs / 1e6, score, name) for name, _, macs, score in rows if score is not None]:
        RunFiles(folder).write(
            folder / "models.svg", markup.labelled(f"{title} (%) against MACs", points, "M MACs").encode()
        )
