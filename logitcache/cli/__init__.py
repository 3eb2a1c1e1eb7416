"""The command line. It declares flags only, and imports the rest when a command runs."""

from collections.abc import Callable
from typing import Any

import click

from logitcache import __version__, console
from logitcache.cli.running import run
from logitcache.errors import without_secrets

Decorator = Callable[[Any], Any]


def _option(*names: str, help: str, metavar: str | None = None, multiple: bool = False) -> Decorator:
    """Values stay text: the settings' own validation judges flags and presets alike."""
    if metavar is None:
        return click.option(*names, help=help, default=None, is_flag=True)
    last = None if multiple else lambda _, option, values: _last(max(option.opts, key=len), values)
    return click.option(*names, help=help, metavar=metavar, multiple=True, callback=last)


def _last(flag: str, values: tuple[str, ...]) -> str | None:
    if len(values) > 1:
        console.warn(f"{flag} is given {len(values)} times. The last wins: {values[-1]}.")
    return values[-1] if values else None


_JSON = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
_SETTINGS = [
    _option(
        "-c", "--config", "presets", metavar="PRESET", multiple=True, help="A preset's path or name; the later wins."
    ),
    _option("--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Any key of docs/config.md."),
    _JSON,
]
_COMMON = [
    _option("-b", "--batch-size", metavar="N", help="Views per step, over all ranks."),
    _option("-j", "--workers", metavar="N", help="Loader processes."),
    _option("--device", metavar="NAME", help="cpu, cuda, cuda:N or mps.  [default: the best there is]"),
    *_SETTINGS,
]
_CACHE = _option("--cache", metavar="DIR|URL", help="The cache's folder or URL.  [default: cache]")
_MOVED = [
    _option("--data", metavar="DATA", help="Where the images are, if they have moved."),
    _option("--unlabelled", metavar="DATA", multiple=True, help="The same for unlabelled images."),
]
_SIZE = _option("--img-size", metavar="PX|HxW", help="The model's input size.")
_VAL_FRACTION = _option("--val-fraction", metavar="F", help="Share of the labelled images held out for validation.")
_CLASS_MAP = _option("--class-map", metavar="FILE", help="Maps the data's class names to the model's.")
_CLASS_NAMES = _option(
    "--class-names", metavar="FILE|a,b,c", help="The classes, for a CLIP or SigLIP model. A file may describe them."
)
_OTHER = _option("--other", metavar="NAME", help="A catch-all class, for what is none of the others.")
_STRICT = _option("--strict", help="Stop at an undecodable file instead of leaving it out.")
_FITTING = [
    _option("--val", metavar="DATA", help="Validation images.  [default: the data's val folder]"),
    _VAL_FRACTION,
    click.option(
        "--pretrained/--no-pretrained",
        default=None,
        help="Start from the model's published weights.  [default: if it has any and the data is small]",
    ),
    _option("--epochs", metavar="N", help="Passes over the data.  [default: suits the data]"),
    _option("--seed", metavar="S", help="Seed of the weights and the order.  [default: 0]"),
    _option("--output", metavar="DIR", help="The run's folder.  [default: runs/COMMAND-MODEL]"),
    _STRICT,
]


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:  # which may quote a signed URL
            raise click.UsageError(without_secrets(error.format_message()), error.ctx) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def main() -> None:
    """Distil an image classifier, and pay for the teacher once.

    \b
      logitcache build --data photos --class-names cat,dog --output pets.onnx

    or step by step:

    \b
      logitcache save --teacher resnet50.a1_in1k --data photos
      logitcache check
      logitcache distill --student mobilenetv3_small_100

    Running a command again resumes it. MODEL is a timm name, hf-hub:ORG/NAME, a model folder, ARCHITECTURE@FILE or
    py:MODULE:FACTORY. DATA is a folder of class folders, a CSV/TSV list, or tar, zip, Parquet or Arrow files.
    DATA and --cache may be at s3://, gs://, az://, hf:// or http(s):// URLs.
    """


def _students(student: tuple[str, ...], img_size: tuple[str, ...], **flags: Any) -> dict[str, Any]:
    if len(student) > 1 and len(img_size) > 1:
        return {"student": student, "img_sizes": img_size, **flags}
    return {"student": student[0] if len(student) == 1 else student, "img_size": _last("--img-size", img_size), **flags}


def _command(name: str, summary: str, *options: Decorator, to_keys: Callable[..., dict[str, Any]] = dict) -> None:
    """`to_keys` turns flags that depend on each other into keys."""

    def callback(**flags: Any) -> None:
        run(name, **to_keys(**flags))

    for option in reversed(options):
        callback = option(callback)
    main.command(name, help=summary)(callback)


_command(
    "build",
    "Make a small model from photos, as one file that fits a latency.",
    _option("--data", metavar="DATA", help="The photos, with or without labels."),
    _option("--class-names", metavar="FILE|a,b,c", help="The classes. A file may describe them."),
    _option("--labels", metavar="FILE.csv", help="A list of path and label, for some of the photos."),
    _OTHER,
    _option("--negatives", metavar="DATA", help="Photos that belong to the catch-all class."),
    _option("--teacher", metavar="MODEL", help="A teacher of your own.  [default: SigLIP2]"),
    _option("--output", metavar="FILE.onnx|.tflite|.pte", help="The file to write."),
    _option("--budget-ms", metavar="MS", help="The latency that the file may have here.  [default: 10]"),
    _option("--minutes", metavar="M", help="About how long it may take.  [default: 15]"),
    _option("--project", metavar="DIR", help="The folder for the steps' work.  [default: NAME-project]"),
    *_COMMON,
)
_command(
    "review",
    "Correct the teacher in the browser.",
    _option("--cache", metavar="DIR", help="A cache that holds embeddings.  [default: cache]"),
    _option("--project", metavar="DIR", help="The folder of a build, instead."),
    _option("--labels", metavar="FILE.csv", help="The list to keep.  [default: the project's, or CACHE-labels.csv]"),
    _option("--port", metavar="N", help="On this machine's loopback.  [default: 8642, or a free one]"),
    _option("--no-browser", help="Only print the address."),
    *_MOVED,
    *_SETTINGS,
)
_command(
    "save",
    "Run the teacher on seeded views and store its top classes or embeddings.",
    _option("--teacher", metavar="MODEL", multiple=True, help="The teacher. Repeat it for an ensemble."),
    _CLASS_NAMES,
    _OTHER,
    _option("--data", metavar="DATA", help="The training images."),
    _option("--unlabelled", metavar="DATA", multiple=True, help="More images, with no labels."),
    _CACHE,
    _option("--from", "from_cache", metavar="CACHE", help="Run only the teacher's head, on this cache's embeddings."),
    _option("--epochs", metavar="N", help="Views per image; 0 only indexes.  [default: 20; 1 if the teacher is dear]"),
    _option("--topk", metavar="K|auto", help="Classes stored per view.  [default: 10]"),
    _option("--seed", metavar="S", help="Seed of the views.  [default: 0]"),
    _SIZE,
    _VAL_FRACTION,
    _option("--classes", metavar="data|teacher", help="Whose classes the targets cover.  [default: data]"),
    _CLASS_MAP,
    _option("--append", help="Add images that the cache does not hold yet."),
    _option("--skip-changed", help="Carry on without changed or deleted images."),
    _option("--part", metavar="I/N", help="Do share I (from 0) of N."),
    _STRICT,
    *_COMMON,
)
_command(
    "check",
    "Prove that a cache is whole and still reproduces.",
    _CACHE,
    *_MOVED,
    _option("--teacher", metavar="MODEL", multiple=True, help="The teacher.  [default: the cache's]"),
    _CLASS_NAMES,
    _option("--no-teacher", help="Verify files, images and pixels only."),
    _option("--all", help="Replay every view and hash every image."),
    _option("--part", metavar="I/N", help="Do share I (from 0) of N."),
    _option("--repair", help="Drop damaged files, so that save makes them again."),
    *_COMMON,
)
_command(
    "distill",
    "Train a student on a cache.",
    _option("--student", metavar="MODEL", multiple=True, help="The model to train. Several share one pass."),
    _CACHE,
    *_MOVED,
    _option("--temperature", metavar="T", help="Softens teacher and student."),
    _option("--skip-changed", help="Leave out the views of changed or deleted images."),
    _option("--live", help="Run the teacher on every batch instead of reading records."),
    _option(
        "--teacher", metavar="MODEL", multiple=True, help="For --live, or an unlabelled --val.  [default: the cache's]"
    ),
    _CLASS_NAMES,
    _option("--img-size", metavar="PX|HxW", multiple=True, help="The input size: once for all, or once for each."),
    *_FITTING,
    *_COMMON,
    to_keys=_students,
)
_command(
    "train",
    "Train with no teacher: a baseline, or a teacher for your classes.",
    _option("--model", metavar="MODEL", help="The model to train; with -c probe, the backbone."),
    _CLASS_NAMES,
    _OTHER,
    _option("--data", metavar="DATA", help="The training images."),
    _SIZE,
    *_FITTING,
    *_COMMON,
)
_command(
    "eval",
    "Score a model against labels or its teacher, and show its errors.",
    _option("--model", metavar="MODEL", help="The model to score."),
    _CLASS_NAMES,
    _OTHER,
    _option("--data", metavar="DATA", help="The images; of a split folder, its validation part."),
    _SIZE,
    _VAL_FRACTION,
    _CLASS_MAP,
    _option("--predictions", metavar="FILE", help="Write each image's prediction as CSV."),
    _option("--html", metavar="FILE", help="Write a page that shows the errors."),
    _option("--cache", metavar="DIR|URL", help="For images with no labels: score agreement with its teacher."),
    _option("--teacher", metavar="MODEL", multiple=True, help="That teacher, if it has moved.  [default: the cache's]"),
    *_COMMON,
)
_command(
    "predict",
    "Tell what images show.",
    _option("--model", metavar="MODEL", help="The model to ask."),
    _CLASS_NAMES,
    _OTHER,
    _option("--data", metavar="FILE|DATA", help="One image, or many; of a split folder, its validation part."),
    _option("--topk", metavar="K", help="Classes per image.  [default: 3]"),
    _option("--output", metavar="FILE.csv", help="Write the predictions there instead of printing them."),
    _SIZE,
    *_COMMON,
)
_command(
    "plan",
    "Try the teacher on a few images, and tell what a cache would cost.",
    _option("--teacher", metavar="MODEL", multiple=True, help="The teacher. Repeat it for an ensemble."),
    _CLASS_NAMES,
    _OTHER,
    _option("--data", metavar="DATA", help="The training images."),
    _option("--unlabelled", metavar="DATA", multiple=True, help="More images, with no labels."),
    _option("--student", metavar="MODEL", help="A student to time."),
    _option("--epochs", metavar="N", help="Views per image.  [default: as for save]"),
    _SIZE,
    _option("--classes", metavar="data|teacher", help="Whose classes the targets cover.  [default: data]"),
    _CLASS_MAP,
    *_COMMON,
)
_command(
    "inspect",
    "Show what a cache holds and lacks.",
    _CACHE,
    *_MOVED,
    _option("--html", metavar="FILE", help="Write a page of views, statistics and doubtful labels."),
    _option("--suspects", metavar="FILE", help="Write the likeliest mislabelled images as CSV."),
    _option("--to-label", metavar="FILE", help="Write the images that the teacher is least sure of as CSV."),
    _option("--run", metavar="DIR", help="Add this run's curves to the page."),
    *_SETTINGS,
)
_command(
    "compare",
    "Measure accuracy, latency, size and MACs, and pick the best model for a budget.",
    _option("--model", metavar="MODEL", multiple=True, help="A run's folder or an exported file. Repeat it."),
    _option("--data", metavar="DATA", help="Images to score on.  [default: the cache's validation images]"),
    _option("--cache", metavar="DIR", help="Knows the images and the teacher.  [default: the runs' own]"),
    _option("--teacher", metavar="MODEL", multiple=True, help="For images with no labels.  [default: the cache's]"),
    _VAL_FRACTION,
    _CLASS_MAP,
    _option("--budget-ms", metavar="MS", help="The latency that the best model may have."),
    _option("--format", metavar="onnx|tflite|pte", help="In which runtime folders are timed.  [default: onnx]"),
    _option("--int8", help="Time and score folders in int8."),
    _SIZE,
    _option("--html", metavar="FILE", help="Write a page that plots accuracy against latency."),
    *_COMMON,
)
_command(
    "export",
    "Write a model for ONNX Runtime, LiteRT or ExecuTorch, and verify it there.",
    _option("--model", metavar="MODEL", help="The model to export."),
    _option("--output", metavar="FILE.onnx|.tflite|.pte", help="The file to write."),
    _option("--int8", help="Quantise it, and report the accuracy in float and in int8."),
    _option("--cache", metavar="DIR", help="Its images calibrate int8.  [default: the run's own]"),
    _option("--data", metavar="DATA", help="Images to score on; with no --cache, also to calibrate on."),
    _VAL_FRACTION,
    _CLASS_MAP,
    _SIZE,
    *_SETTINGS,
)
_command(
    "copy",
    "Publish a cache or fetch one, verified and without local paths.",
    _CACHE,
    _option("--output", metavar="DIR|URL", help="The folder or bucket to copy it to."),
    _option("--epochs", metavar="N", help="Only its first epochs.  [default: all complete ones]"),
    *_SETTINGS,
)
_command(
    "demo",
    "Run all stages on a small built-in image set, in a few minutes.",
    _option("--data", metavar="DATA", help="Try it on your own labelled images instead."),
    _option("--output", metavar="DIR", help="The folder to work in.  [default: logitcache-demo]"),
    _option("--seed", metavar="S", help="Seed of every stage.  [default: 0]"),
    *_COMMON,
)
