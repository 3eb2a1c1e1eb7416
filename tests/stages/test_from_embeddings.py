"""`save --from`: a new head on stored embeddings."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import cli, flip_bit, make_images, views
from text_image import make_backbone, make_text_image

import logitcache

STORE = ["save", "-c", "embeddings", "--data", "data", "--cache", "stored", "--epochs", "2"]
FROM = ["save", "--from", "stored", "--cache", "new"]


def probe(backbone, *options, output="probe"):
    cli("train", "-c", "probe", "--model", backbone, "--data", "val", "--output", output, *options)


def assert_like_a_real_save(*options, tolerance=3e-3):
    real = cli("save", "--data", "data", "--cache", "real", "--epochs", "2", *options).json
    for epoch in (0, 1):
        (images, targets), (real_images, real_targets) = views("new", epoch), views("real", epoch)
        assert torch.equal(images, real_images)
        torch.testing.assert_close(targets, real_targets, atol=tolerance, rtol=0)
    cli("check", "--cache", "new", "--all")
    return real


@pytest.mark.parametrize("family, first", [("siglip", ["--class-names", "red,green"]), ("clip", [])])
def test_new_names_give_what_the_real_teacher_would(project, family, first):
    make_text_image("towers", family)
    cli(*STORE, "--teacher", "towers", *first, "--img-size", "24", "--set", "trust_teacher=true")
    names = ["--class-names", "red,green,blue,yellow", "--topk", "2"]
    assert cli(*FROM, *names).json["new_records"] == 74
    assert_like_a_real_save("--teacher", "towers", *names, "--img-size", "24", "--set", "trust_teacher=true")
    assert cli("save", "--cache", "new", "--epochs", "3").json["new_records"] == 37


def test_one_prompt_setting_can_change_alone(project):
    make_text_image("towers")
    cli(*STORE, "--teacher", "towers", "--class-names", "red,green,blue")
    cli(*FROM, "--set", "class_shares={red: 6, green: 3, blue: 1}", "--topk", "auto")
    torch.testing.assert_close(views("new", 0)[1].mean(0), torch.tensor([0.6, 0.3, 0.1]), atol=2e-3, rtol=0)
    cli("check", "--cache", "new")
    assert "different teacher" in cli(*FROM, "--class-names", "red,blue", status=3).json["message"]


@pytest.mark.parametrize("backbone, form", [("teacher", "fp16"), ("teacher", "int8"), ("vit", "fp16")])
def test_a_probe_gives_what_the_real_teacher_would(project, backbone, form):
    make_backbone("vit")
    cli(*STORE, "--teacher", backbone, "--set", f"embeddings={form}")
    probe(backbone)
    result = cli(*FROM, "--teacher", "probe").json
    real = assert_like_a_real_save("--teacher", "probe", tolerance=3e-3 if form == "fp16" else 0.05)
    assert result["teacher_top1"] == pytest.approx(real["teacher_top1"], abs=3)


def test_the_backbone_sees_only_a_few_views(project):
    cli(*STORE, "--teacher", "teacher", "--epochs", "4")
    probe("teacher")
    seen = []

    def count(module, inputs):
        if isinstance(module, torch.nn.Conv2d) and module.in_channels == 3:
            seen.append(len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        assert cli(*FROM, "--teacher", "probe").json["new_records"] == 148
    assert 4 <= sum(seen) < 20


def test_it_resumes_in_parts_and_follows_appended_images(project):
    cli(*STORE, "--teacher", "teacher")
    probe("teacher")
    assert cli(*FROM, "--teacher", "probe", "--part", "1/2").json["new_records"] == 37
    assert cli(*FROM).json["new_records"] == 37
    flip_bit(next(Path("new/shards").iterdir()))
    cli("check", "--cache", "new", "--repair", status=3)
    make_images("data", 9, seed=5)
    cli("save", "--cache", "stored", "--append")
    assert cli(*FROM).json["new_records"] == 37 + 18
    shutil.rmtree("stored")
    assert cli("check", "--cache", "new", "--all").json["views"] == 92


def test_what_does_not_fit_is_refused_and_nothing_is_written(project):
    make_backbone("vit")
    cli(*STORE, "--teacher", "teacher")
    shutil.copytree("teacher", "tuned")
    state = load_file("tuned/model.safetensors")
    state["layer4.0.conv1.weight"] *= 1.05
    save_file(state, "tuned/model.safetensors")
    probe("teacher")
    probe("teacher", "--img-size", "48", output="larger")
    probe("vit", output="on-vit")
    for options, status, message in [
        (["--teacher", "tuned"], 3, "another backbone"),
        (["--teacher", "on-vit"], 3, "another backbone"),
        (["--teacher", "larger"], 3, "fitted at 48x48"),
        (["--teacher", "probe", "--img-size", "48"], 3, "32x32 views"),
        (["--teacher", "probe", "--set", "mixup=0"], 3, "mixup"),
        (["--teacher", "probe", "--seed", "1"], 3, "seed"),
        (["--teacher", "probe", "--epochs", "3"], 3, "2 complete epochs"),
        (["--teacher", "probe", "--set", "teacher_mean=[0, 0, 0]"], 3, "another backbone"),
        (["--teacher", "vit"], 2, "no head"),
        (["--teacher", "probe", "--teacher", "teacher"], 2, "one --teacher"),
        (["--teacher", "probe", "--append"], 2, "--append"),
        (["--teacher", "probe", "--from", "cache"], 2, "no embeddings"),
        (["--teacher", "probe", "--from", "absent"], 2, "no cache"),
        (["--teacher", "probe", "--cache", "stored"], 2, "makes a new cache"),
    ]:
        assert message in cli(*FROM, *options, status=status).json["message"], options
        assert not Path("new").exists()
    cli("save", "--teacher", "probe", "--data", "data", "--cache", "new", "--epochs", "0", "--seed", "1")
    assert "other views" in cli(*FROM, status=3).json["message"]
    assert logitcache.Cache("new").complete_epochs == []


def test_views_of_a_deleted_image_stay_out(project):
    cli(
        "save", "-c", "from-names", "--teacher", "teacher", "--unlabelled", "data", "--cache", "stored", "--epochs", "0"
    )
    gone = sorted(Path("data").glob("*/*"))[:20]
    for path in gone:
        path.unlink()
    cli("save", "--cache", "stored", "--epochs", "1", "--skip-changed")
    assert cli(*FROM, "--topk", "2").json["new_records"] == 17
    cli("inspect", "--cache", "new", "--to-label", "next.csv")
    listed = {Path(line.split(",")[0]) for line in Path("next.csv").read_text().splitlines()[1:]}
    assert listed == set(Path("data").glob("*/*"))
