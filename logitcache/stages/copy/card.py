"""The README.md of a published cache: what it holds, and which teacher and data it needs."""

import re

from logitcache import console, files
from logitcache.cache import inventory
from logitcache.cache.local import Local
from logitcache.cache.recorded import Recording
from logitcache.cache.store import Store
from logitcache.errors import counted, some
from logitcache.public import code
from logitcache.remote.url import Location, Url

NAME = "README.md"
_START = "<!-- `logitcache copy` rewrites this part. Text before or after it is kept. -->"
_END = "<!-- End of that part. -->"
_OURS = re.compile(f"{re.escape(_START)}.*{re.escape(_END)}", re.DOTALL)


def write(store: Store | Recording, local: Local, source: Location) -> None:
    """What people have written in the copy's card, or else in the source's, such as a licence, stays."""
    earlier = _read(store.folder) or _read(source)
    part = f"{_START}\n{text(store, local) if isinstance(store, Store) else _of_recording(store)}{_END}"
    card, count = _OURS.subn(lambda _: part, earlier)
    if not count:
        card = f"{earlier.rstrip()}\n\n{part}\n".lstrip()
    files.write_atomic(store.folder / NAME, card.encode(errors="surrogateescape"))


def text(store: Store, local: Local) -> str:
    manifest, first = store.manifest, store.segments[0].samples
    image_bytes = sum(int(segment.samples.rows["bytes"].sum(dtype="int64")) for segment in store.segments)
    teachers = [
        f"{code(info.name)} at {info.size[0]}×{info.size[1]}, whose weights have the checksum `{info.weights}`"
        + (f", asked for {len(info.prompts.names):,} class names" if info.prompts else "")
        for info in manifest.teachers
    ]
    examples = map(code, first.keys[:3])
    data = f"{sum(store.sizes):,} files, {console.size_text(image_bytes)}, such as {', '.join(examples)}"
    places = [path for path in (local.data, *local.unlabelled) if path]
    if urls := [code(path.absolute) for path in places if path.is_url]:
        data += f"; they were read from {', '.join(urls)}"
    targets = [f"the top {manifest.topk} of {len(manifest.classes):,} classes"] if manifest.topk else []
    if manifest.embeddings:
        targets.append(f"{manifest.embeddings} embeddings of {manifest.embedding_size:,}")
    recipe = {"seed": manifest.seed, **manifest.recipe.model_dump(mode="json", exclude={"aa_ops"})}
    facts = {
        "teacher": " and ".join(teachers),
        "data": data,
        "classes": some([*map(code, manifest.classes[:20]), *manifest.classes[20:]], 20) or "none",
        "holds": f"{counted(len(store.complete_epochs()), 'epoch')} of {' and '.join(targets)}",
        "recipe": ", ".join(f"{key}={value}" for key, value in recipe.items()),
        "id": f"`{manifest.id}`, format {manifest.format}; the data has the digest `{store.segments[-1].digest}`",
    }
    lines = "".join(f"- **{name}**: {value}\n" for name, value in facts.items())
    given = f"--cache {store.folder if isinstance(store.folder, Url) else 'THIS_FOLDER_OR_ITS_URL'}"
    if not places or (local.data and not local.data.is_url):
        given += " --data DATA"
    if not all(path.is_url for path in local.unlabelled):
        given += "".join(f" --unlabelled {path.absolute if path.is_url else 'DATA'}" for path in local.unlabelled)
    return (
        f"# A logitcache cache of teacher targets\n\n{lines}\n"
        "It holds no images. You need the same files, byte for byte, under any names and in any layout or archive.\n"
        "A URL that needs a signature must be given again, with your own.\n"
        "You need the teacher only to add epochs, or to prove the targets with `check --teacher`.\n\n"
        f"```sh\nlogitcache check {given} --no-teacher\nlogitcache distill {given} --student resnet10t\n```\n"
    )


def _of_recording(store: Recording) -> str:
    manifest = store.manifest
    outputs = "".join(f"- {code(each.name)}: {list(each.shape)} as {each.store}\n" for each in manifest.outputs)
    return (
        f"# A logitcache cache of teacher outputs\n\n{outputs}\n"
        f"It has {counted(len(store.complete_epochs()), 'epoch')} "
        f"of {manifest.items:,} items, and the id `{manifest.id}`. It holds no inputs: read it with "
        "`logitcache.Replay` and the data set that it was recorded from.\n"
    )


def _read(folder: Location) -> str:
    # Some servers refuse to say that a file is missing, so the inventory is asked.
    return (folder / NAME).read_bytes().decode(errors="surrogateescape") if NAME in inventory.sizes(folder) else ""
