"""The table and the plot of a run that exports several models."""

from collections.abc import Sequence
from pathlib import Path

from logitcache import files
from logitcache.report import markup
from logitcache.text import write_rows
from logitcache.training.outcome import Shape


def write(shapes: Sequence[Shape]) -> None:
    if len(shapes) < 2:
        return
    folder = Path(shapes[0].model).parent
    rows = [(Path(shape.model).name, shape.parameters, shape.macs, shape.top1) for shape in shapes]
    write_rows(folder / "models.csv", ["model", "parameters", "macs", "top1"], rows)
    if points := [(macs / 1e6, top1, name) for name, _, macs, top1 in rows if top1 is not None]:
        files.write_atomic(folder / "models.svg", markup.labelled("Top-1 (%) against MACs", points, "M MACs").encode())
