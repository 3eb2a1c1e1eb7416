"""Wrote fixtures/models-0.2.0, in an empty folder, with the code and the tests of commit e9e9971 on the path."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
from logitcache.training.optimization import Optimization
from support import CLASSES, Command, at, cli, log_lines, picture
from test_released_models import MODELS, TRAIN, predictions

import logitcache

if __name__ == "__main__":
    assert logitcache.__version__ == "0.2.0"
    generator = np.random.default_rng(0)
    for n in range(30):
        folder = Path("data", CLASSES[n % 3])
        folder.mkdir(parents=True, exist_ok=True)
        picture(generator, 2 - n % 3, 16, 16).save(folder / f"{n}.png")

    cli(*TRAIN, "--output", "calm")
    expected = {"losses": [line["loss"] for line in log_lines("calm")]}
    cli("save", "--teacher", "calm", "--data", "data", "--epochs", 1, "--set", "trust_teacher=true")
    expected["cache"] = {key: cli("inspect").json[key] for key in ("recipe", "samples")}
    stop = at(Optimization, "update", 5)
    Command(*TRAIN, "--output", "run", "--set", "checkpoint_seconds=0", prepare=stop).wait(-signal.SIGKILL)

    common = ["--data", "data", "--img-size", 16]
    network = ["--set", 'model_kwargs={"channels": [16, 16, 8, 8], "stem_width": 8}']
    cli("train", "--model", "resnet10t", *network, *common, "-b", 8, "--epochs", 15, "-c", "gentle", "--output", "base")
    cli("train", "-c", "probe", "--model", "base", *common, "--output", "probed")
    cli("train", "-c", "prune", "--model", "base", *common, "-b", 8, "--epochs", 15, "--output", "narrowed")
    shutil.move("probed/model", "probe")
    shutil.move("narrowed/model", "pruned")
    cli("export", "--model", "pruned", "--output", "float.onnx")
    cli("export", "--model", "pruned", "--output", "int8.onnx", "--int8", "--data", "data", "--set", "max_loss=100")
    expected |= {model: predictions(model) for model in MODELS}
    Path("expected.json").write_text(json.dumps(expected))

    for name in ("calm", "cache", "base", "probed", "narrowed", "run/model"):
        shutil.rmtree(name)
    for path in [*Path().glob("*.out"), *Path().glob("*.err"), Path("run/.lock")]:
        path.unlink()
