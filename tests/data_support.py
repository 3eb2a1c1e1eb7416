"""Small data sets whose pictures show their class, so that a test can verify each label against the pixels."""

import io
import itertools
import tarfile
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from logitcache.config.data import DataConfig
from logitcache.data import discovery
from logitcache.files import pack, unpack

ANIMALS = ["ant", "bee", "cow"]
_serial = itertools.count()


def pixels(kind):
    """Channel `kind` is the brightest. No two pictures are the same."""
    values = np.random.default_rng(next(_serial)).integers(0, 60, (16, 16, 3), np.uint8)
    values[..., kind % 3] += 180
    return values


def picture(kind):
    Image.fromarray(pixels(kind)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def pictures(pattern, count, names=ANIMALS):
    """Picture n is of class n % 3. The pattern may use {n} and {name}."""
    return {pattern.format(n=n, name=names[n % 3]): picture(n) for n in range(count)}


def classes_in(folder, count, names=ANIMALS):
    return pictures(folder + "/{name}/{n}.png", count, names)


def rows(header, pattern, count):
    """The pattern may use {n}, {name} and {k}, the number of the class."""
    lines = [pattern.format(n=n, name=ANIMALS[n % 3], k=n % 3) for n in range(count)]
    return "\n".join([header, *lines] if header else lines) + "\n"


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


def write(files, top="d"):
    """Writes a folder, or an archive if the name ends like one."""
    path = Path(top)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    elif path.suffix == ".tar":
        with tarfile.open(path, "w") as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(as_bytes(content))
                archive.addfile(member, io.BytesIO(as_bytes(content)))
    else:
        for name, content in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(as_bytes(content))
    return path


def labelled(listings, names):
    """How many images there are and how many have a label, after checking each label against its picture."""
    total = 0
    with_label = 0
    for listing in listings:
        for label, data in zip(listing.labels, listing.root.read(listing.keys, listing.spans)):
            kind = np.asarray(Image.open(io.BytesIO(data)).convert("RGB")).mean((0, 1)).argmax()
            assert label in (None, names[kind])
            total += 1
            with_label += label is not None
    return total, with_label


def counts(data, names=ANIMALS, **settings):
    """The numbers of training images, of those with a label, and of labelled validation images."""
    data = Path(data) if isinstance(data, str) else data
    held_out = discovery.find(data, DataConfig(**settings), validation=True, quiet=True)
    listings = discovery.listings_of(data, [], DataConfig(**settings), records := {})
    # Obeying what was decided gives the same as deciding it.
    record = unpack(pack(records[discovery.DATA]))
    for first, validation in ((listings, False), (held_out.listings, True)):
        again = discovery.find(data, DataConfig(**settings), validation=validation, quiet=True, record=record).listings
        assert [(each.keys, each.labels) for each in again] == [(each.keys, each.labels) for each in first]
    training = labelled(listings, names)
    return *training, labelled(held_out.listings, names)[1] if held_out.has_validation else 0
