"""Prints the int8 table of docs/results.md. Run it again to resume.

python benchmarks/cifar_int8.py VAL --cache CACHE --resnet RUN --mobilenet RUN [--tuning DATA] [--work DIR]

VAL has a folder for each class, and neither run has seen it. The cache calibrates, and teaches the MobileNet with
`-c qat`. VAL decides nothing: layers are kept in float for one file only, by the labelled images of --tuning.
"""

import argparse
from pathlib import Path

import fixed

import logitcache as lc
from logitcache.cli import summaries


def files_of(run: Path, name: str, arguments: argparse.Namespace) -> list[Path]:
    """Exports a run in float and in int8."""
    in_float, in_int8 = arguments.work / f"{name}.onnx", arguments.work / f"{name}-int8.onnx"
    if not in_float.exists():
        lc.export(lc.ExportConfig(model=run, output=in_float, threads=1))
    if not in_int8.exists():
        lc.export(lc.ExportConfig(model=run, output=in_int8, int8=True, cache=arguments.cache, max_loss=100, threads=1))
    return [in_float, in_int8]


def partly_float(arguments: argparse.Namespace) -> Path:
    if not (file := arguments.work / "mobilenet-partly-int8.onnx").exists():
        images = {"cache": arguments.cache, "data": arguments.tuning}
        lc.export(lc.ExportConfig(model=arguments.mobilenet, output=file, int8=True, threads=1, **images))
    return file


def trained_for_int8(arguments: argparse.Namespace) -> Path:
    config = fixed.DistillConfig(
        student=arguments.mobilenet,
        cache=arguments.cache,
        output=arguments.work / "mobilenet-qat",
        transform="qat",
        epochs=arguments.qat_epochs,
        lr_base=arguments.qat_lr,
        img_size=64,
        batch_size=64,
        workers=0,
        threads=1,
    )
    lc.distill(config)
    return config.output


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("val", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--resnet", type=Path)
    parser.add_argument("--mobilenet", type=Path)
    parser.add_argument("--tuning", type=Path)
    parser.add_argument("--work", type=Path, default=Path("runs/cifar-int8"))
    parser.add_argument("--qat-epochs", type=int, default=4)
    parser.add_argument("--qat-lr", type=float, default=2e-3, help="at batch 256")
    given = parser.parse_args()
    files = files_of(given.resnet, "resnet", given) if given.resnet else []
    if given.mobilenet:
        files += files_of(given.mobilenet, "mobilenet", given)
        files += [partly_float(given)] if given.tuning else []
        files += files_of(trained_for_int8(given), "mobilenet-qat", given)
    print(summaries.compare(lc.compare(lc.CompareConfig(model=files, data=given.val, threads=1, timing_seconds=3))))
