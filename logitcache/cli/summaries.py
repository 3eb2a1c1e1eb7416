"""Each command's result in a few lines."""

from typing import Any

from logitcache.console import printable, size_text, time_text
from logitcache.errors import counted, some


def build(result: Any) -> str:
    ran = [step.command for step in result.steps if step.ran]
    lines = ["It ran:", *(f"  {command}" for command in ran), ""] if ran else ["Nothing has changed."]
    lines.append(
        f"{result.output}: {result.student} at {result.img_size} px, {size_text(result.bytes)} in {result.precision}, "
        f"{result.latency_ms:.3g} ms ({time_text(result.seconds)})"
    )
    if result.top1 is not None:
        lines.append(f"top-1 {result.top1:.1f}, on labelled photos that it has not learnt from")
    elif result.agreement is not None:
        lines.append(f"agreement with the teacher {result.agreement:.1f}, on photos that it has not learnt from")
    lines += _false_accepts(result)
    if moved := sorted((item for item in result.changes.items() if item[1]), key=lambda item: -abs(item[1])):
        lines.append(
            f"by class, against the last file: {some([f'{name} {change:+.0f}' for name, change in moved], 10)}"
        )
    return "\n".join([*lines, f"report: {result.report}" if result.report else "There are too few photos to score it."])


def save(result: Any) -> str:
    held = f"{result.samples:,} images, {counted(result.epochs, 'epoch')}, {result.records:,} records"
    lines = [f"{result.cache}: {held}, {size_text(result.bytes)} ({time_text(result.seconds)})"]
    if result.retained_mass is not None:
        top1, top5, mass = result.teacher_top1, result.teacher_top5, result.retained_mass
        accuracy = "" if top1 is None else f"top-1 {top1:.1f}, top-5 {top5:.1f}, "
        lines.append(f"teacher on {result.new_records:,} new views: {accuracy}retained mass {mass:.1%}")
    if result.teacher_map is not None:
        lines.append(f"teacher on stored views that mostly show one image: mAP {result.teacher_map:.1f}")
    return "\n".join(lines)


def check(result: Any) -> str:
    lines = [f"{problem.kind}: {problem.message}" for problem in result.problems]
    lines += [f"dropped {path}" for path in result.repaired]
    if result.pixels:
        lines.append(
            f"{counted(result.epochs, 'complete epoch')}, {result.views:,} views replayed, pixels {result.pixels}"
        )
    if result.error is not None:
        lines.append(f"error {result.error:.2e}, diff_rate {result.diff_rate:.2%}")
    if result.embedding_error is not None:
        lines.append(f"embedding_error {result.embedding_error:.2e}")
    lines += [f"not verified: {gap}" for gap in result.unverified]
    passed = "OK, as far as it was verified" if result.unverified else "OK"
    return "\n".join([*lines, passed if result.ok else "FAILED"])


def _scores(result: Any) -> str:
    if result.map is None:
        text = f"top-1 {result.top1:.2f}, top-5 {result.top5:.2f}, balanced {result.balanced:.2f}"
        title, by_class = "recall", result.recall
    else:
        text = f"mAP {result.map:.2f}, F1 {result.f1:.2f}"
        title, by_class = "average precision", result.average_precision
    text += f", loss {result.loss:.3f}"
    text += f" (by {result.neighbours} nearest neighbours)" if result.neighbours else ""
    weakest = sorted(by_class.items(), key=lambda item: item[1])[:3]
    return f"{text}\nlowest {title}: {', '.join(f'{name} {value:.1f}' for name, value in weakest)}"


def _confusions(result: Any) -> list[str]:
    pairs = [f"{each.label} for {each.prediction} ({each.images})" for each in result.confusions[:5]]
    return [f"it takes {', '.join(pairs)}"] if pairs else []


def _false_accepts(result: Any) -> list[str]:
    share = result.false_accepts
    return [] if share is None else [f"false accepts: {share:.1f}% of the catch-all's images get another class"]


def _probe(result: Any) -> str:
    lines = [f"{result.model}: a probe with penalty {result.penalty:g} ({time_text(result.seconds)})"]
    if result.cross_validated_top1 is not None:
        lines.append(
            f"cross-validated top-1 {result.cross_validated_top1:.1f} on {result.cross_validated_images:,} images"
        )
    lines += _confusions(result)
    if result.top1 is not None:
        lines.append(f"validation: {_scores(result)}")
    return "\n".join(lines)


def train(result: Any) -> str:
    if hasattr(result, "confusions"):
        return _probe(result)
    which = f"epoch {result.best_epoch} of {result.epochs}"
    if not result.best_epoch:
        which = f"the floor, which {counted(result.epochs, 'epoch')} of training did not beat"
    text = f"{result.model}: {which} ({time_text(result.seconds)})"
    lines = [text] if result.top1 is None else [text, _scores(result)]
    if result.agreement is not None:
        images = "validation images" if result.agreement_on == "validation" else "training images, which flatters it"
        lines.append(f"agreement with the teacher {result.agreement:.1f}, measured on {images}")
    if result.floor is not None:
        lines.append(
            f"floor {result.floor:.2f}: a head on the frozen model, on the same {result.validation_images:,} images"
        )
    for shape in result.shapes if len(result.shapes) > 1 else ():
        top1 = "" if shape.top1 is None else f"  top-1 {shape.top1:.2f}"
        top1 = top1 if shape.map is None else f"  mAP {shape.map:.2f}"
        lines.append(
            f"{shape.macs / 1e6:>9,.1f} M MACs {shape.parameters / 1e6:>7.2f} M parameters{top1}  {shape.model}"
        )
    return "\n".join(lines)


def distill(result: Any) -> str:
    if not hasattr(result, "runs"):
        return train(result)
    return "\n".join(train(run) if run.model else f"{run.folder}: {run.error}" for run in result.runs)


def evaluate(result: Any) -> str:
    left_out = f", without {result.left_out:,} that it has learnt from" if result.left_out else ""
    scores = _scores(result) if result.agreement is None else f"agreement with the teacher {result.agreement:.2f}"
    return "\n".join([f"{result.images:,} images{left_out}: {scores}", *_false_accepts(result), *_confusions(result)])


def predict(result: Any) -> str:
    if result.output:
        left_out = f"; {counted(len(result.skipped), 'file')} left out" if result.skipped else ""
        return f"{result.output}: {counted(result.images, 'image')}{left_out}"
    names = {name: text.split(",")[0] for name, text in result.descriptions.items()}
    width, lines = min(60, max(len(each.key) for each in result.predictions)), []
    for each in result.predictions:
        pairs = [f"{names.get(name, name)} {value:.1%}" for name, value in zip(each.classes, each.probabilities)]
        text = ", ".join(pairs) if each.tags is None else f"{', '.join(each.tags) or 'no tags'}  ({', '.join(pairs)})"
        lines.append(f"{each.key:<{width}}  {text}".replace("\n", " "))
    return "\n".join([*lines, *(f"{key:<{width}}  cannot be decoded" for key in result.skipped)])


def demo(result: Any) -> str:
    rows = [(row.name, f"{row.top1:.1f}", f"{row.parameters / 1e6:.2f} M", row.saw) for row in result.models]
    table = [
        f"{name:<26}{top1:>6}{size:>12}  {saw}"
        for name, top1, size, saw in [("", "top-1", "parameters", "trained on"), *rows]
    ]
    return "\n".join([f"Accuracy on {result.test_images:,} images that no model saw:", *table])


def copy(result: Any) -> str:
    held = f"{counted(result.epochs, 'epoch')}, {size_text(result.bytes)}"
    done = f"copied {result.new_shards:,} of {counted(result.shards, 'shard')}"
    return f"{result.output}: {held}; {done} ({time_text(result.seconds)})"


def plan(result: Any) -> str:
    embeddings = f", with embeddings of {result.embedding_size:,}" if result.embedding_size else ""
    lines = [f"{result.images:,} images × {counted(result.epochs, 'epoch')}{embeddings}"]
    if result.topk:
        lines.append(f"{'k':>5}  retained mass  KL to dense  {'disk':>9}")
    for choice in result.choices:
        mark, disk = "  <- recommended" if choice.topk == result.topk else "", size_text(choice.bytes)
        lines.append(
            f"{choice.topk:>5}  {choice.retained_mass:>13.1%}  {choice.kl:>11.3f}  {disk:>9}{mark}"
            if choice.topk
            else f"they take {disk}"
        )
    lines.append(f"save takes about {time_text(result.save_seconds)}")
    if result.speedup:
        lines.append(
            f"a student epoch takes {time_text(result.student_epoch_seconds)}: "
            f"{result.speedup:.1f}× as fast as with a live teacher"
        )
    if result.break_even_epochs:
        lines.append(
            f"the cache pays for itself after {result.break_even_epochs:.0f} student epochs, over all students"
        )
    return "\n".join([*lines, result.command])


def inspect(result: Any) -> str:
    sizes = {
        "epochs": f"{result.epochs} complete; incomplete: {some(result.incomplete_epochs, 10) or 'none'}",
        "records": f"{result.records:,} in {size_text(result.bytes)}",
    }
    if hasattr(result, "outputs"):
        outputs = ", ".join(f"{name} {each['shape']} as {each['store']}" for name, each in result.outputs.items())
        return _facts({"items": f"{result.samples:,}, seed {result.seed}", "outputs": outputs, **sizes})
    facts = {
        "images": f"{result.samples:,} ({result.labelled:,} labelled; {len(result.skipped):,} files left out)",
        "teacher": f"{' + '.join(result.teachers)} at {result.img_size[0]}x{result.img_size[1]}, {result.precision}",
        "logits": f"top {result.topk} of {result.classes:,} classes" if result.topk else "none",
        "task": result.task
        + ("" if result.teacher_map is None else f"; the teacher's mAP is {result.teacher_map:.1f}"),
        "features": f"{result.embeddings} embeddings of {result.embedding_size:,}" if result.embeddings else "none",
        **sizes,
        "recipe": ", ".join(
            f"{key}={value}" for key, value in {"seed": result.seed, **result.recipe}.items() if key != "aa_ops"
        ),
    }
    return "\n".join([_facts(facts), *(f"wrote {path}" for path in result.written)])


def _facts(facts: dict[str, str]) -> str:
    return "\n".join(f"{name:<9}{text}" for name, text in facts.items())


def review(result: Any) -> str:
    done = f"{result.labels}: {counted(result.labelled, 'labelled photo')}, and {result.unusable:,} unusable"
    return "\n".join([done, *(["Carry on with:"] * bool(result.commands)), *(f"  {each}" for each in result.commands)])


def export(result: Any) -> str:
    size = size_text(result.bytes) + (" in int8" if result.precision == "int8" else "")
    lines = [f"{result.output}: {size}; its outputs are within {result.error:.1e} of torch's"]
    if result.map is not None:
        lines.append(f"mAP on {result.images:,} images: float {result.float_map:.2f}, this file {result.map:.2f}")
    elif result.top1 is not None:
        scores = f"float {result.float_top1:.2f}, this file {result.top1:.2f}"
        lines.append(f"top-1 on {result.images:,} images: {scores}")
    elif result.loss is not None:
        same = "" if result.agreement is None else f"the float model's top class for {result.agreement:.1f}%, "
        lines.append(f"on {result.images:,} images with no labels: {same}an estimated loss of {result.loss:.2f} points")
    if result.float_layers:
        lines.append(f"kept in float: {some(result.float_layers, 10)}")
    return "\n".join(lines)


def compare(result: Any) -> str:
    rows = [[printable(cell) for cell in row] for row in result.table()]
    widths = [max(map(len, column)) for column in zip(*rows)]
    sides = "<" + ">" * (len(widths) - 3) + "<<"
    table = [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths)).rstrip() for row in rows
    ]
    return "\n".join([*table, "", *result.conditions(), result.verdict()])
