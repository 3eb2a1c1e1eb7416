"""No command replaces an input, a file that it did not write, or one of its own that has been edited."""

import json
import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import STUDENT, cli

from logitcache import files, outputs
from logitcache.cli import main
from logitcache.errors import ConfigError

ASK = ["--model", "teacher", "--data", "val"]
WRITERS = [
    (["predict", *ASK, "--output"], "out.csv"),
    (["eval", *ASK, "--predictions"], "out.csv"),
    (["inspect", "--html"], "out.html"),
    (["inspect", "--suspects"], "out.csv"),
    (["inspect", "--to-label"], "out.csv"),
]
DISTILL = ["distill", "--student", "resnet10t", *STUDENT, "--output", "run", "--val", "val", "--epochs"]


@pytest.mark.parametrize(
    ("command", "name"),
    [*WRITERS, (["export", "--model", "teacher", "--output"], "out.onnx"), (["compare", *ASK, "--html"], "out.html")],
)
def test_a_strangers_file_or_a_place_that_takes_none_is_refused_by_name(project, command, name):
    Path(name).write_text("mine")
    Path("folder", name).mkdir(parents=True)
    for path in (name, f"folder/{name}", f"{name}/{name}"):
        assert path in cli(*command, path, status=2).stderr
    assert Path(name).read_text() == "mine"


@pytest.mark.parametrize(("command", "name"), WRITERS)
def test_our_own_file_is_replaced_until_it_is_edited(project, command, name):
    Path(name).touch()
    cli(*command, name)
    cli(*command, name)
    Path(name).write_text(edited := Path(name).read_text() + "checked\n")
    cli(*command, name, status=2)
    assert Path(name).read_text() == edited and not list(Path().glob(".*partial"))


def test_our_own_file_is_kept_while_it_is_an_input_or_another_output(project):
    cli("eval", *ASK, "--predictions", "val/p.csv")
    os.symlink("val/p.csv", "link.csv")
    again = ["eval", "--model", "teacher", "--data", "val/p.csv", "--predictions", "link.csv"]
    assert "both predictions and data" in cli(*again, status=2).stderr
    assert "both" in cli("inspect", "--suspects", "a.csv", "--to-label", "a.csv", status=2).stderr


def test_a_list_beside_the_page_stays_once_it_is_edited(project):
    cli("inspect", "--html", "r.html")
    Path("r.suspects.csv").write_text("my verdicts")
    assert cli("inspect", "--html", "r.html").json["written"] == ["r.html"]
    assert Path("r.suspects.csv").read_text() == "my verdicts"


def test_an_edit_during_the_work_is_kept_and_a_killed_writers_scratch_goes(empty):
    killed = files.atomic(path := Path("out.csv"))
    killed.__enter__().write_text("half")
    Path(".film.partial").write_text("not ours")
    with pytest.raises(ConfigError, match="out.csv"), outputs.replacing(path) as scratch:  # noqa: RUF043
        scratch.write_text("ours")
        path.write_text("mine")
    files.sweep_partials(Path(), float("inf"))
    assert sorted(os.listdir()) == [".film.partial", "out.csv"] and path.read_text() == "mine"


@pytest.mark.parametrize("name", ["log.jsonl", "config.yaml", "models.csv", "model/weights.bin"])
def test_a_run_does_not_start_among_a_strangers_files(project, name):
    (path := Path("run", name)).parent.mkdir(parents=True)
    path.write_text('{"mine": 1}\n')
    cli(*DISTILL, 1, status=2)
    assert path.read_text() == '{"mine": 1}\n'


def test_edits_in_a_run_survive_running_it_again_and_for_longer(project):
    cli(*DISTILL, 1, "--set", "eval_metric=loss")
    card, notes = Path("run/model/README.md"), Path("run/model/logitcache.json")
    card.write_text(card.read_text().replace("---\n", "---\nlicense: mit\n", 1) + "\nBy us.\n")
    notes.write_text(mine := json.dumps(json.loads(notes.read_text()) | {"owner": "us"}))
    shutil.move("run", "moved")
    again = [*DISTILL[:-1], "--output", "moved", "--set", "eval_metric=loss", "--epochs"]
    cli(*again, 1)
    assert Path("moved/model/logitcache.json").read_text() == mine
    best = cli(*again, 6).json["best_epoch"]
    text = Path("moved/model/README.md").read_text()
    assert best > 1 and "license: mit" in text and "By us." in text and f"at epoch {best}," in text
    assert [path.read_text() for path in Path("moved").rglob("*.edited*")] == [mine]


def test_pages_and_cards_hold_no_local_folder_and_terminals_no_escape_code(project):
    Path("private").mkdir()
    teacher = Path("teacher").rename("private/net").absolute()
    name = "\x1b[31m<b>`ü☃"
    Path("data/red").rename(Path("data", name))
    Path("map.json").write_text(json.dumps({name: "red"}))
    cli("save", "--teacher", teacher, "--data", "data", "--cache", "new", "--epochs", 1, "--class-map", "map.json")
    cli("inspect", "--cache", "new", "--html", "r.html")
    cli("copy", "--cache", "new", "--output", "shared")
    cli(*DISTILL, 1, "--cache", "new")
    for path in ("r.html", "shared/README.md", "run/model/README.md", "run/model/logitcache.json"):
        assert "private" not in Path(path).read_text()
    assert "`\\x1b[31m<b>'ü☃`" in Path("shared/README.md").read_text()
    command = ["eval", "--model", "run", "--data", "data", "--set", "score_learnt=true"]
    shown = CliRunner(charset="cp1252").invoke(main, command, color=True, catch_exceptions=False).stdout
    assert "\\x1b[31m<b>`ü\\u2603" in shown


def test_a_folder_may_start_with_a_tilde(project):
    Path("val").rename("~nobody-at-all")
    assert cli("predict", "--model", "teacher", "--data", "~nobody-at-all").json["images"] == 12
