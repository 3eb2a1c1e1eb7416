"""Teachers in transformers' format give what transformers itself computes for the replayed clips."""

import pytest
import torch
from clip_support import make_sounds, make_videos, replayed, save
from support import CLASSES, cli
from text_image import make_text_image

import logitcache

transformers = pytest.importorskip("transformers")
NAMES = {"id2label": dict(enumerate(CLASSES)), "initializer_range": 0.3}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16, **NAMES}


def ast():
    config = transformers.ASTConfig(num_mel_bins=32, max_length=64, **LAYERS)
    return transformers.ASTForAudioClassification(config), transformers.ASTFeatureExtractor(1, 16_000, 32, 64)


def wav2vec2():
    convolutions = {"conv_dim": (8, 8), "conv_stride": (10, 10), "conv_kernel": (20, 10)}
    config = transformers.Wav2Vec2Config(num_conv_pos_embedding_groups=2, **convolutions, **LAYERS)
    return transformers.Wav2Vec2ForSequenceClassification(config), transformers.Wav2Vec2FeatureExtractor(1, 8000)


def whisper():
    sizes = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16, "init_std": 0.3}
    config = transformers.WhisperConfig(max_source_positions=50, **sizes, **NAMES)
    return transformers.WhisperForAudioClassification(config), transformers.WhisperFeatureExtractor(chunk_length=1)


def videomae():
    config = transformers.VideoMAEConfig(image_size=32, num_frames=4, **LAYERS)
    processor = transformers.VideoMAEVideoProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    return transformers.VideoMAEForVideoClassification(config), processor


def vivit():
    config = transformers.VivitConfig(image_size=32, num_frames=2, **LAYERS)
    processor = transformers.VivitImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    return transformers.VivitForVideoClassification(config), processor


def published(make):
    torch.manual_seed(0)
    network, processor = make()
    network.save_pretrained("teacher")
    processor.save_pretrained("teacher")
    return network.eval(), processor


@pytest.mark.parametrize("make", [ast, wav2vec2, whisper])
def test_audio_classifiers(empty, make):
    network, extractor = published(make)
    make_sounds("data", 6)
    save("teacher", "audio", epochs=1, trust_teacher=True, embeddings="fp16")
    audio, _, targets = replayed(0)
    assert logitcache.Cache().sample_rate == extractor.sampling_rate
    inputs = extractor(list(audio.numpy()), sampling_rate=extractor.sampling_rate, return_tensors="pt")
    torch.testing.assert_close(targets, network(**inputs).logits.softmax(1), atol=1e-3, rtol=0)
    assert targets.std(0).max() > 0.0005 and cli("check", "-j", 0).json["ok"]
    assert cli("eval", "--model", "teacher", "--data", "data", "--set", "clip_seconds=0.5").json["images"] == 6


def test_a_clip_that_the_extractor_would_cut_is_refused(empty):
    published(ast)
    make_sounds("data", 3)
    with pytest.raises(logitcache.ConfigError, match="would cut off the end of a clip of 1 s"):
        save("teacher", "audio", clip_seconds=1)


@pytest.mark.parametrize("make", [videomae, vivit])
def test_video_classifiers(empty, make):
    network, processor = published(make)
    make_videos("data", 6)
    save("teacher", "video", epochs=1, trust_teacher=True)
    _, video, targets = replayed(0)
    assert video.shape[1] == network.config.num_frames
    inputs = torch.cat(
        [processor(list(clip.permute(0, 2, 3, 1).numpy()), return_tensors="pt").pixel_values for clip in video]
    )
    torch.testing.assert_close(targets, network(inputs).logits.softmax(1), atol=1e-3, rtol=0)
    assert targets.std(0).max() > 0.0005 and cli("check", "-j", 0).json["ok"]
    assert cli("eval", "--model", "teacher", "--data", "data").json["images"] == 6
    with pytest.raises(logitcache.ConfigError, match="frames, not 6"):
        save("teacher", "video", cache="other", frames=6)


def test_a_zero_shot_teacher_sees_frames_and_a_new_head_needs_no_decoding(empty):
    make_text_image("teacher")
    make_videos("data", 6)
    common = {"epochs": 1, "frames": 2, "trust_teacher": True}
    save("teacher", "video", cache="direct", class_names=CLASSES, **common)
    save("teacher", "video", cache="features", embeddings="fp16", topk=0, **common)
    cli("save", "--from", "features", "--class-names", ",".join(CLASSES))
    torch.testing.assert_close(replayed(0)[2], replayed(0, "direct")[2], atol=5e-3, rtol=0)
    assert cli("check", "-j", 0).json["ok"]
