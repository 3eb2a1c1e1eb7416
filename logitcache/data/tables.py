"""A CSV or TSV list of paths and labels as a source."""

import os
import posixpath
from pathlib import Path

from logitcache.data.listing import Listing, is_image
from logitcache.data.names import canonical
from logitcache.errors import ConfigError
from logitcache.text import read_rows

TABLE_EXTENSIONS = (".csv", ".tsv", ".txt")
_PATH_TITLES = {"path", "file", "filename", "filepath", "image", "imagepath", "img"}
_LABEL_TITLES = {"label", "labels", "class", "classname", "category", "target"}


def list_table(path: Path) -> Listing:
    """Paths are relative to the list's folder. An empty label means an unlabelled image."""
    rows = read_rows(path, "\t;,| " if path.suffix.lower() == ".txt" else "\t;,|")
    first = next((n for n, (_, cells) in enumerate(rows) if any(map(is_image, cells)) and cells[0][:1] != "#"), None)
    if first is None:
        raise ConfigError(f"{path} names no image. Each row needs a path such as cats/1.jpg, and may have a label.")
    header, where, what = _columns(path, [cells for _, cells in rows[:first]], [cells for _, cells in rows[first:]])
    listing, seen = Listing(os.path.abspath(path.parent)), dict[str, tuple[int, str | None]]()
    for line, cells in rows[first:]:
        name = cells[where] if where < len(cells) else ""
        if cells == header or (cells[0].startswith("#") and not (path.parent / name).is_file()):
            continue
        if not is_image(name):
            raise ConfigError(f"{path}, line {line}: '{name}' in column {where + 1} is not an image's path.")
        if header and len(cells) > len(header):
            raise ConfigError(f"{path}, line {line} has more cells than the header. Quote cells that hold a delimiter.")
        label = (cells[what] or None) if what is not None and what < len(cells) else None
        if label and "\n" in label:
            raise ConfigError(f"{path}, line {line}: a label runs over several lines. Look for an unclosed quote.")
        if "\\" in name and not (path.parent / name).exists():
            name = name.replace("\\", "/")
        key = posixpath.normpath(name)
        if key not in seen:
            seen[key] = line, label
            listing.add(key, label)
        elif canonical(seen[key][1] or "") != canonical(label or ""):
            raise ConfigError(f"{path} gives {key} two labels, on lines {seen[key][0]} and {line}. Keep one.")
    return listing


def _columns(path: Path, above: list[list[str]], rows: list[list[str]]) -> tuple[list[str], int, int | None]:
    """The header, if one of the rows above the data is one, and the columns of paths and labels."""
    where = next(n for n, cell in enumerate(rows[0]) if is_image(cell))
    for cells in reversed(above):
        titles = ["".join(filter(str.isalpha, cell.lower())) for cell in cells]
        if what := [n for n, title in enumerate(titles) if title in _LABEL_TITLES and n != where]:
            return cells, next((n for n, title in enumerate(titles) if title in _PATH_TITLES), where), what[0]
    others = sorted({n for cells in rows for n, cell in enumerate(cells) if cell and cells[0][:1] != "#"} - {where})
    if len(others) > 1:
        raise ConfigError(f"{path} has several columns that could be the label. Add a header with 'path' and 'label'.")
    return [], where, others[0] if others else None
