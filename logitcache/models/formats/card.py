"""The README.md of a model folder."""

import contextlib
import json
import re
from pathlib import Path

from logitcache import public
from logitcache.models.model import Model
from logitcache.models.narrowing import pruned
from logitcache.models.notes import NOTES, ModelNotes
from logitcache.models.output_kinds import ClassScores
from logitcache.outputs import RunFiles


def write_with_notes(model: Model, notes: ModelNotes, folder: Path, run: RunFiles) -> None:
    """In a card that the user has edited, only those lines change that are still as the earlier notes gave them."""
    path, new = folder / "README.md", _encoded(text(model, notes))
    if is_edited := not run.is_ours(path):
        old = new
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # the notes may be gone or edited too
            old = _encoded(text(model, json.loads((folder / NOTES).read_bytes())))
        fresh = {line.partition(b":")[0]: line for line in new.splitlines()}
        changes = {
            line: fresh.get(line.partition(b":")[0], line) for line in old.splitlines() if line.startswith(b"- ")
        }
        new = re.sub(rb"[^\r\n]+", lambda line: changes.get(line[0], line[0]), path.read_bytes())
    run.write(path, new, holds_edits=is_edited)
    run.write(folder / NOTES, json.dumps(notes, indent=2).encode())


def _encoded(card: str) -> bytes:
    return card.encode(errors="backslashreplace")


def text(model: Model, notes: ModelNotes) -> str:
    assert model.classes is not None
    scores = notes["scores"]
    facts = {
        "architecture": model.architecture or type(model.module).__name__,
        "size": f"{notes['parameters']:,} parameters, {notes['macs']:,} MACs",
        "input": f"{len(model.mean)}×{model.size[0]}×{model.size[1]}, mean {model.mean}, std {model.std}",
        "teacher": " + ".join(map(public.code, notes.get("teachers", []))) or "none",
        "data": f"{public.code(notes['data'])}: {notes['images']:,} images",
        "outputs": model.output.describe(len(model.classes)),
        "recipe": ", ".join(f"{key}={json.dumps(value)}" for key, value in notes["recipe"].items()),
        "accuracy": "not measured: the run had no validation data",
    }
    if model.clip:
        each = f"{model.clip.describe(model.size)}; the network takes"
        facts["input"] = f"{each} {facts['input']}. `logitcache export` writes both steps into one file"
        facts["data"] = facts["data"].removesuffix("images") + "files"
    if scores and "map" in scores:
        facts["accuracy"] = (
            f"mAP {scores['map']:.2f}, F1 {scores['f1']:.2f} at epoch {notes['epoch']}, on the validation images that "
            "also chose that epoch and the thresholds in logitcache.json"
        )
    elif scores:
        facts["accuracy"] = (
            f"top-1 {scores['top1']:.2f}, top-5 {scores['top5']:.2f}, balanced {scores['balanced']:.2f} at epoch "
            f"{notes['epoch']}, on the validation images that also chose that epoch"
        )
    elif "agreement" in notes:
        assert isinstance(model.output, ClassScores)
        facts["accuracy"] = (
            f"not measured; {model.output.agreement_text.format(notes['agreement'])} the unlabelled "
            f"validation images, which also chose epoch {notes['epoch']}"
        )
    if notes["epoch"] == 0 and "probe" not in notes:
        facts["recipe"] = "a linear head on the frozen network, which further training did not beat"
    if found := notes.get("probe"):
        facts["architecture"] = f"a linear head on the frozen {public.code(notes['backbone'])}"
        facts["recipe"] = f"logistic regression, penalty {found['penalty']:g}, temperature {found['temperature']:.3g}"
        measured = {"cross-validated": found["cross_validated_top1"], "on validation images": scores and scores["top1"]}
        figures = [f"top-1 {top1:.2f} {how}" for how, top1 in measured.items() if top1 is not None]
        facts["accuracy"] = ", ".join(figures) or "not measured"
    lines = "".join(f"- **{name}**: {value}\n" for name, value in facts.items())
    usage = '\n```python\nmodel = timm.create_model("local-dir:THIS_FOLDER", pretrained=True).eval()\n```\n'
    if not model.architecture:
        usage = ""
    if is_pruned := pruned.KEY in model.arguments:
        usage = _pruning(model)
    task = "image-feature-extraction" if model.headless else "image-classification"
    if model.clip:
        task = "feature-extraction" if model.headless else f"{'audio' if model.hears else 'video'}-classification"
    library = "logitcache" if is_pruned or (found and not model.architecture) else "timm"
    header = f"---\nlibrary_name: {library}\npipeline_tag: {task}\n---\n"
    return f"{header}# Model from `logitcache {notes['command']}`\n\n{lines}{usage}"


def _pruning(model: Model) -> str:
    """How to load a pruned model, and its widths."""
    spec = "THIS_FOLDER" if model.architecture else "py:MODULE:FACTORY@THIS_FOLDER"
    widths = pruned.widths(model.arguments[pruned.KEY])
    rows = "".join(f"| `{layer}` | {before} | {after} |\n" for layer, (before, after) in widths.items())
    return (
        f"\ntimm alone cannot build this pruned model. Every `logitcache` command takes `{spec}`. In Python:\n"
        f'\n```python\nimport logitcache\n\nmodel = logitcache.load_model("{spec}")\n```\n'
        "\n## Widths\n\nThese are output channels. Layers that are not listed have kept all of theirs.\n"
        f"\n| layer | before | after |\n|---|---|---|\n{rows}"
    )
