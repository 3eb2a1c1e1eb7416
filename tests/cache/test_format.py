"""The codec, the manifest and the sample list."""

import zlib
from pathlib import Path

import lmdb
import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_cache, cli, kinds, views

import logitcache
from logitcache import files
from logitcache.cache import codec, segments
from logitcache.cache.manifest import NAME, Manifest
from logitcache.data.samples import ROW, Samples

names = st.text(st.characters(exclude_categories=["Cs"]) | st.just("\udce9"), min_size=1, max_size=8)
layouts = st.lists(
    st.tuples(st.sampled_from(["int8", "int16", "int32", "float16", "float32"]), st.integers(1, 12), st.booleans()),
    min_size=1,
    max_size=4,
).map(lambda specs: [codec.Column(name=str(n), dtype=d, width=w, descending=s) for n, (d, w, s) in enumerate(specs)])


def any_bits(layout, count):
    generator = np.random.default_rng(count)
    raw = {c.name: generator.bytes(count * c.width * c.stored.itemsize) for c in layout}
    return {c.name: np.frombuffer(raw[c.name], c.stored).reshape(count, c.width) for c in layout}


@given(layouts, st.integers(1, 50))
def test_codec_is_lossless_for_any_bits(layout, count):
    columns = any_bits(layout, count)
    back = codec.decode(layout, codec.encode(layout, columns, "here"), count, "here")
    assert all(back[n].tobytes() == c.tobytes() and back[n].shape == c.shape for n, c in columns.items())


@given(layouts, st.integers(1, 20), st.data())
def test_codec_notices_any_flip_cut_or_move(layout, count, data):
    good = codec.encode(layout, any_bits(layout, count), "here")
    place, flipped = data.draw(st.integers(0, len(good) - 1)), bytearray(good)
    flipped[place] ^= 1 << data.draw(st.integers(0, 7))
    for arguments in [
        (bytes(flipped), count, "here"),
        (good[:place], count, "here"),
        (good, count, "there"),
        (good, count + 1, "here"),
    ]:
        with pytest.raises(ValueError, match="chunk"):
            codec.decode(layout, *arguments)


def test_a_decompression_bomb_is_refused():
    payload, layout = zlib.compress(bytes(1 << 27), 1), [codec.Column(name="seed", dtype="int32", width=1)]
    for count, words in [(8, "wrong size"), (1 << 25, "limit")]:
        with pytest.raises(ValueError, match=words):
            codec.decode(layout, codec.tag("here", payload) + payload, count, "here")


@given(data=st.data())
def test_manifest_notices_any_flip_or_cut(template, tmp_path_factory, data):
    good, folder = (template / "cache" / NAME).read_bytes(), tmp_path_factory.mktemp("manifest")
    place, flipped = data.draw(st.integers(0, 900) | st.integers(0, len(good) - 1)), bytearray(good)
    flipped[place] ^= 1 << data.draw(st.integers(0, 7))
    for damaged in (flipped, good[:place]):
        (folder / NAME).write_bytes(damaged)
        with pytest.raises(logitcache.CacheError, match="damaged"):
            Manifest.read(folder)


@given(classes=st.lists(names, min_size=3, max_size=6), seed=st.integers(0, 2**63 - 1))
def test_manifest_round_trips(template, tmp_path_factory, classes, seed):
    manifest = Manifest.read(template / "cache").model_copy(update={"classes": classes, "seed": seed})
    manifest.write(folder := tmp_path_factory.mktemp("manifest"))
    assert Manifest.read(folder) == manifest


@given(
    key=st.sampled_from(sorted(Manifest.model_fields)),
    value=st.recursive(st.none() | st.integers(-(2**40), 2**40) | st.text(max_size=3), st.lists, max_leaves=3),
)
def test_a_forged_manifest_is_refused_or_harmless(template, tmp_path_factory, key, value):
    folder = tmp_path_factory.mktemp("forged")
    for part in ("samples", "shards", "head.bin"):
        (folder / part).symlink_to(template / "cache" / part)
    (folder / NAME).write_bytes(files.seal(files.unseal((template / "cache" / NAME).read_bytes()) | {key: value}))
    try:
        target = views(logitcache.Cache(folder, template / "data"), 0)[1]
    except logitcache.CacheError:
        return
    assert np.allclose(target, views(template / "cache", 0)[1])


@given(st.lists(st.tuples(names, st.none() | names), min_size=1, max_size=20))
def test_sample_lists_round_trip_any_names(tmp_path_factory, entries):
    keys, labels = zip(*entries)
    samples, folder = Samples.of(np.zeros(len(keys), ROW), keys, labels), tmp_path_factory.mktemp("samples")
    segments.write(folder, 0, "", samples, {keys[0]: "empty"})
    (back,) = segments.read_all(folder, segments.chain("", samples))
    assert back.samples.keys == list(keys) and back.samples.keys[-1] == keys[-1] and back.skipped == {keys[0]: "empty"}
    assert back.samples.classes == samples.classes and np.array_equal(back.samples.rows, samples.rows)


def test_a_newer_format_says_so_and_is_never_repaired(project):
    path = Path("cache", NAME)
    path.write_bytes(files.seal(files.unseal(path.read_bytes()) | {"format": 99, "novelty": 1}))
    assert "Upgrade" in kinds("--repair")["newer_format"] and path.exists()


def test_files_open_with_the_plain_libraries_whatever_lmdbs_default(project, monkeypatch):
    monkeypatch.setenv("LMDB_DEFAULT_LIB_VERSION", "1")
    cli("save", "--epochs", "6")
    assert msgpack.unpackb(Path("cache", NAME).read_bytes())["topk"] == 2
    (shard,) = Path("cache/shards").glob("*e00005*.mdb")
    assert shard.read_bytes()[16:24] == bytes.fromhex("dec0efbe01000000")  # the magic number, and the old data version
    with lmdb.open(str(shard), subdir=False, readonly=True, lock=False) as opened:
        assert opened.stat()["entries"] == 2


def test_many_shards_and_chunks_give_the_same_cache(project, monkeypatch):
    monkeypatch.setattr("logitcache.cache.manifest.CHUNK_ROWS", 8)
    monkeypatch.setattr("logitcache.cache.manifest.SHARD_ROWS", 16)
    monkeypatch.setattr("logitcache.cache.segments.MAP_ABOVE_BYTES", 0)
    cli("save", "--teacher", "teacher", "--data", "data", "--cache", "new", "--epochs", "5", "--topk", "2", "-b", "7")
    assert len(list(Path("new/shards").iterdir())) == 15 and cli("check", "--cache", "new").json["views"] == 128
    assert_same_cache("cache", "new")
