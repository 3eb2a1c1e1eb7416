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
    key, title = ("top1", "Top-1") if shapes[0].map is None else ("map", "mAP")
    rows = [(Path(shape.model).name, shape.parameters, shape.macs, getattr(shape, key)) for shape in shapes]
    write_rows(folder / "models.csv", ["model", "parameters", "macs", key], rows)
    if points := [(macs / 1e6, score, name) for name, _, macs, score in rows if score is not None]:
        files.write_atomic(
            folder / "models.svg", markup.labelled(f"{title} (%) against MACs", points, "M MACs").encode()
        )
