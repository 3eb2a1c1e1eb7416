"""A tree of folders as a source: each top-level folder is a class, whatever lies below it."""

import os
from pathlib import Path

from logitcache.data.listing import Listing, is_clutter, is_image

VALIDATION_NAMES = ("val", "validation", "valid", "test")


def splits(root: Path) -> tuple[str, str | None]:
    """The folders of the training and validation parts; "" and None if the root is not split."""
    with os.scandir(root) as entries:
        folders = {e.name.lower(): e.name for e in entries if os.path.isdir(e) and not is_clutter(e.name)}
    validation = next((folders[name] for name in VALIDATION_NAMES if name in folders), None)
    # A lone "train" among other names is a class: the vehicle.
    if "train" in folders and (validation or len(folders) == 1):
        return folders["train"], validation
    return "", None


def list_folder(root: Path, part: str) -> Listing:
    listing = Listing(root)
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
                listing.ignored[Path(entry.name).suffix.lower() or "no extension"] += 1
    return listing
