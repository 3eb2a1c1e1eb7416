"""No score counts an image that the model has learnt from, or a copy of one."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import STUDENT, cli, make_images, picture

from logitcache.config.runtime import RuntimeConfig
from logitcache.data import copies, discovery, learnt, mirroring, shares
from logitcache.data.index import index
from logitcache.data.learnt import Learnt

TRAIN = ["train", "--model", "resnet10t", *STUDENT, "--epochs", 1, "--output", "run"]


def listed(folder):
    listings = discovery.find(Path(folder), quiet=True).listings
    return index(listings, RuntimeConfig()).samples, discovery.roots_of(listings)


def bursts(root, scenes, shots):
    """Each shot is a little further along its scene, and a little darker."""
    generator = np.random.default_rng(0)
    for scene in range(scenes):
        whole = picture(generator, scene % 2, 200, 200 + 2 * shots)
        (folder := Path(root, "ab"[scene % 2])).mkdir(parents=True, exist_ok=True)
        for shot in range(shots):
            part = whole.crop((2 * shot, 0, 200 + 2 * shot, 200)).point(lambda level, shot=shot: level - shot)
            part.save(folder / f"{scene}-{shot}.jpg", quality=70)


def scenes_of(samples):
    return {key.rpartition("-")[0] for key in samples.keys}


@pytest.mark.parametrize(("scenes", "shots"), [(40, 4), (8, 25)])
def test_a_burst_or_a_film_stays_on_one_side(empty, scenes, shots):
    bursts("data", scenes, shots)
    samples, roots = listed("data")
    for fraction in (0.1, 0.3):
        held = shares.held_out(samples, roots, fraction)
        assert 0 < held.sum() < len(held) and not scenes_of(samples.take(held)) & scenes_of(samples.take(~held))


def test_distinct_images_and_parts_that_all_look_alike_are_no_copies(empty):
    make_images("data", 60)
    Path("data/part").mkdir()
    generator = np.random.default_rng(0)
    part = np.asarray(picture(generator, 0))
    for n in range(30):
        Image.fromarray(generator.normal(part, 12).clip(0, 255).astype("uint8")).save(f"data/part/{n}.png")
    samples, roots = listed("data")
    assert len(set(copies.groups(samples, roots))) == 90
    np.testing.assert_array_equal(shares.held_out(samples, roots, 0.2), samples.held_out(0.2))


def test_no_class_is_held_out_whole(empty):
    make_images("data", 40, classes=[f"class{n}" for n in range(30)])
    samples, roots = listed("data")
    held = shares.held_out(samples, roots, 0.6)
    assert held.any() and len(set(samples.rows["label"][~held])) == 30


def test_every_stage_holds_out_the_same_bursts_and_a_run_resumes_on_them(empty):
    bursts("data", 20, 4)
    count = cli(*TRAIN, "--data", "data", "--val-fraction", 0.3).json["validation_images"]
    assert count % 4 == 0 < count == cli("eval", "--model", "run", "--data", "data").json["images"]
    assert cli(*TRAIN, "--data", "data", "--val-fraction", 0.3, "--epochs", 2).json["validation_images"] == count
    saved = cli("save", "--teacher", "run", "--data", "data", "--epochs", 1, "--set", "trust_teacher=true")
    student = cli("distill", "--student", "resnet10t", *STUDENT, "--epochs", 1)
    assert (saved.json["samples"], student.json["validation_images"]) == (80 - count, count)
    assert "not in the cache" not in saved.stderr + student.stderr
    assert cli("save", "--append").json["samples"] == 80 - count


def test_a_model_its_file_and_its_offspring_know_their_images(project):
    first = sorted(Path("data/red").iterdir())
    shutil.copy(first[0], "val/red/same.png")
    Image.open(first[1]).resize((60, 60)).save("val/red/again.jpg", quality=60)
    assert cli(*TRAIN, "--data", "data", "--val", "val").json["validation_images"] == 12
    result = cli("eval", "--model", "run", "--data", "val").json
    assert (result["images"], result["left_out"]) == (12, 2)
    cli("export", "--model", "run", "--output", "m.onnx")
    make_images("more", 9, seed=5)
    cli(*TRAIN, "--model", "run", "--data", "more", "--output", "next")
    shutil.copytree("run/model", "alone")
    for model in ("run", "alone", "m.onnx", "next"):
        assert "score_learnt" in cli("eval", "--model", model, "--data", "data", status=2).stderr
    cli("compare", "--model", "teacher", "--model", "m.onnx", "--data", "data", status=2)
    assert cli("eval", "--model", "run", "--data", "data", "--set", "score_learnt=true").json["images"] == 37


def test_a_note_too_short_for_all_images_leaves_out_those_that_it_cannot_tell(project, monkeypatch):
    monkeypatch.setattr(learnt, "MOST_IN_A_NOTE", 20)
    short = Learnt.of_models([{"learnt": Learnt.of(*listed("data")).stored()[1]}])
    assert len(short.hashes) == 20 and short.holds(*listed("data")).all() and not short.holds(*listed("val")).any()


def test_a_probe_is_not_cross_validated_on_copies(project):
    bursts("shots", 30, 4)
    for number, path in enumerate(sorted(Path("shots").glob("*/*"), key=lambda path: path.name)):
        path.rename(Path("shots", "ab"[np.random.default_rng(number // 4).integers(2)], path.name))
    probing = ["train", "-c", "probe", "--model", "teacher", "--data", "shots", "--output", "probe"]
    probe = cli(*probing, "--set", "trust_data=true").json
    assert probe["cross_validated_top1"] < 85  # the labels mean nothing, but copies would give 100
    cli("eval", "--model", "probe", "--data", "shots", status=2)


@pytest.mark.parametrize(("mirrored", "flips"), [(True, 0.0), (False, 0.5)])
def test_views_are_not_flipped_where_that_gives_another_class(empty, mirrored, flips):
    generator = np.random.default_rng(0)
    shapes = [np.asarray(picture(generator, 0, 40, 40)) for _ in range(2)]
    for name, shape in (("b", shapes[0]), ("d", shapes[0][:, ::-1] if mirrored else shapes[1])):
        Path("data", name).mkdir(parents=True)
        for n in range(12):
            Image.fromarray(generator.normal(shape, 20).clip(0, 255).astype("uint8")).save(f"data/{name}/{n}.png")
    cli(*TRAIN, "--data", "data")
    cli("save", "--teacher", "run", "--data", "data", "--epochs", 0, "--set", "trust_teacher=true")
    assert f"hflip: {flips}" in Path("run/config.yaml").read_text() and cli("inspect").json["recipe"]["hflip"] == flips


def test_names_tell_of_sides_too():
    for names in (["Left hand", "Right hand"], ["eye_L", "eye_R", "nose"], ["turn-cw", "turn-ccw"]):
        assert mirroring._by_names(names)
    assert not mirroring._by_names(["bright", "dark", "leftovers", "yeast", "cat", "l-shape"])


def noise(root, count, seed=0):
    """Pictures whose labels mean nothing."""
    generator = np.random.default_rng(seed)
    for n in range(count):
        (folder := Path(root, "ab"[n % 2])).mkdir(parents=True, exist_ok=True)
        picture(generator, 0, 32, 32).save(folder / f"{n}.png")


def test_near_copies_do_not_vote_for_each_other(project):
    noise("first", 60)
    shutil.copytree("first", "again")
    for path in list(Path("again").glob("*/*.png")):
        Image.open(path).save(path.with_suffix(".jpg"), quality=100, subsampling=0)
    scoring = ["eval", "--model", "teacher", "--set", "neighbours=1"]
    assert cli(*scoring, "--data", "again").json["top1"] < 75
    assert cli(*scoring, "--data", "first", "--set", "reference=again").json["top1"] < 75


def test_a_probe_at_chance_is_not_written(project):
    noise("noise", 80)
    probing = ["train", "-c", "probe", "--model", "teacher", "--data", "noise", "--output", "probe"]
    assert "no better than chance" in cli(*probing, status=1).stderr and not Path("probe/model").exists()
    cli(*probing, "--set", "trust_data=true")


def test_eval_fits_no_thresholds_to_the_images_that_it_scores(project):
    scored = cli("eval", "--model", "teacher", "--data", "val", "--set", "task=multilabel").json
    assert set(scored["thresholds"].values()) == {0.5}


def test_a_misspelt_class_is_not_left_out_of_the_score(project):
    folder = min(Path("val").iterdir())
    folder.rename(f"{folder}s")
    scoring = ["eval", "--model", "teacher", "--data", "val"]
    assert "--class-map" in cli(*scoring, status=2).stderr
    for cell, images in ((folder.name, 12), ("-", 8)):
        Path("map.csv").write_text(f"{folder.name}s,{cell}\n")
        assert cli(*scoring, "--class-map", "map.csv").json["images"] == images


def test_models_of_different_pixel_ranges_are_not_scored_with_one(project):
    for name, white in (("a", 4095), ("b", 1023)):
        shutil.copytree("teacher", name)
        Path(name, "logitcache.json").write_text(f'{{"pixel_range": [0, {white}]}}')
    assert "pixel_range" in cli("compare", "--model", "a", "--model", "b", "--data", "val", status=2).stderr


def test_a_run_that_is_given_its_training_set_to_validate_on_says_so(project):
    arguments = ["train", "--model", "teacher", "--data", "data", "--epochs", 1]
    result = cli(*arguments, "--val", "data", "--output", "same")
    assert "every score is a training score" in result.stderr and result.json["validation_images"] == 37
    again = cli("eval", "--model", "same", "--data", "data")
    assert "a training score" in again.stderr and again.json["top1"] == result.json["top1"]
    shutil.copytree("data/red", "part/red")
    assert "would flatter" in cli("eval", "--model", "same", "--data", "part", status=2).stderr
    assert "would flatter" in cli(*arguments, "--val", "part", "--output", "other", status=2).stderr
