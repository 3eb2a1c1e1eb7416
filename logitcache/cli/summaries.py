"""Each command's result in a few lines."""

from typing import Any

from logitcache.console import size_text, time_text


def save(result: Any) -> str:
    lines = [
        f"{result.cache}: {result.samples:,} images, {result.epochs} epochs, {result.records:,} records, {size_text(result.bytes)}"
    ]
    if result.new_records:
        accuracy = (
            "" if result.teacher_top1 is None else f"top-1 {result.teacher_top1:.1f}, top-5 {result.teacher_top5:.1f}, "
        )
        lines.append(
            f"teacher on {result.new_records:,} new augmented views: {accuracy}retained mass {result.retained_mass:.1%} "
            f"({time_text(result.seconds)})"
        )
    return "\n".join(lines)


def check(result: Any) -> str:
    lines = [f"{problem.kind}: {problem.message}" for problem in result.problems]
    lines += [f"dropped {path}" for path in result.repaired]
    if result.pixels:
        lines.append(f"{result.epochs} complete epochs, {result.views:,} views replayed, pixels {result.pixels}")
    if result.error is not None:
        lines.append(f"error {result.error:.2e}, diff_rate {result.diff_rate:.2%}")
    return "\n".join([*lines, "OK" if result.ok else "FAILED"])


def _scores(result: Any) -> str:
    text = f"top-1 {result.top1:.2f}, top-5 {result.top5:.2f}, balanced {result.balanced:.2f}, loss {result.loss:.3f}"
    weakest = sorted(result.recall.items(), key=lambda item: item[1])[:3]
    return f"{text}\nlowest recall: {', '.join(f'{name} {value:.1f}' for name, value in weakest)}"


def train(result: Any) -> str:
    text = f"{result.model}: epoch {result.best_epoch} of {result.epochs} ({time_text(result.seconds)})"
    return text if result.top1 is None else f"{text}\n{_scores(result)}"


distill = train


def evaluate(result: Any) -> str:
    return f"{result.images:,} images: {_scores(result)}"


def demo(result: Any) -> str:
    rows = [(row.name, f"{row.top1:.1f}", f"{row.parameters / 1e6:.2f} M", row.saw) for row in result.models]
    table = [
        f"{name:<26}{top1:>6}{size:>12}  {saw}"
        for name, top1, size, saw in [("", "top-1", "parameters", "trained on"), *rows]
    ]
    return "\n".join([f"Accuracy on {result.test_images:,} images that no model saw:", *table])
