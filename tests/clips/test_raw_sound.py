"""16-bit samples are read raw, and give the floats that libsndfile would."""

import io

import numpy as np
import pytest
from clip_support import soundfile

from logitcache.data.media import sound


@pytest.mark.parametrize("container", ["WAV", "WAVEX", "RF64", "W64", "AIFF"])
@pytest.mark.parametrize("channels", [1, 2])
def test_every_16_bit_value_is_decoded_exactly(container, channels, monkeypatch):
    monkeypatch.setattr(sound, "_RAW_BLOCK", 50_000)
    values = np.arange(-(1 << 15), 1 << 15, dtype=np.int16)[:, None].repeat(channels, 1)
    soundfile.write(file := io.BytesIO(), values, 1 << 14, "PCM_16", format=container)
    expected = soundfile.read(io.BytesIO(file.getvalue()), dtype="float32", always_2d=True)[0][:, 0]
    whole, end = sound.excerpts(file, [0, 3], 4, 1 << 14)
    assert np.array_equal(whole, expected)
    assert np.array_equal(end, sound.padded(expected[3 << 14 :], 1 << 16))
