"""A tree of folders as a source: each top-level folder is a class, whatever lies below it."""

import os
from pathlib import Path

from logitcache.data.archives import is_archive
from logitcache.data.listing import Listing, is_clutter, is_image


def subfolders(root: Path) -> list[str]:
    with os.scandir(root) as entries:
        return [entry.name for entry in entries if os.path.isdir(entry) and not is_clutter(entry.name)]


def list_folder(root: Path, part: str) -> tuple[Listing, list[Path]]:
    """The images below `root / part`, and the archives among the other files."""
    listing, archives = Listing(os.path.abspath(root)), []
    start = os.path.realpath(root / part)
    pending: list[tuple[str, str | None, tuple[str, ...]]] = [(f"{part}/" if part else "", None, (start,))]
    while pending:
        prefix, label, trail = pending.pop()
        with os.scandir(trail[-1]) as found:
            entries = sorted(found, key=lambda entry: entry.name)
        for entry in entries:
            if is_clutter(entry.name):
                continue
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                real = os.path.realpath(entry) if entry.is_symlink() else entry.path
                if not any(Path(above).is_relative_to(real) for above in trail):  # a link that leads back up is a loop
                    pending.append((f"{prefix}{entry.name}/", label or entry.name, (*trail, real)))
            elif is_image(entry.name) and (entry.is_symlink() or entry.is_file()):
                listing.add(prefix + entry.name, label)
            else:
                listing.ignore(entry.name)
                archives += [root / prefix / entry.name] * is_archive(entry.name)
    return listing, sorted(archives)
