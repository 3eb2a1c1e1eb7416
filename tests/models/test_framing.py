import numpy as np
import timm
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from logitcache.models import framing

sides = st.tuples(st.integers(5, 90), st.integers(5, 90))


@given(
    sides,
    st.one_of(sides, st.just((32, 32))),
    st.sampled_from(["bilinear", "bicubic", "nearest", "lanczos"]),
    st.sampled_from([0.875, 0.9, 0.95, 1.0, 1.1]),
    st.sampled_from(["center", "squash", "border"]),
)
def test_whole_images_get_timms_very_pixels(shape, size, interpolation, crop_pct, crop_mode):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*shape, 3), dtype="uint8"))
    settings = {"interpolation": interpolation, "crop_pct": crop_pct, "crop_mode": crop_mode}
    expected = timm.data.create_transform((3, *size), **settings, use_prefetcher=True)(image)
    np.testing.assert_array_equal(framing.transform(size, **settings)(image), expected)
