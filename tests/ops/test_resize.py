import numpy as np
import pytest
from PIL import Image, ImageOps

from tensorcore.data.preprocessing import INTERPOLATIONS, Preprocessing
from tensorcore.ops.elementwise.resize import get_oriented_views, resize_and_normalize

SIZES = [(1, 1), (13, 9), (36, 50), (90, 61), (55, 130), (40, 41), (77, 38), (300, 200)]


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_mixed_sizes_in_every_orientation_match_pillow(default_device, interpolation):
    preprocessing = Preprocessing(36, 34, interpolation)
    rng = np.random.default_rng(0)
    sources = [rng.integers(0, 256, (height, width, 3), np.uint8) for width, height in SIZES]
    widths, heights = np.array(SIZES).T
    offsets = np.cumsum([0] + [image.size for image in sources[:-1]])
    orientations = np.arange(1, 9)
    views = get_oriented_views(offsets, 3 * widths, widths, heights, orientations)
    table = np.column_stack([*views, *preprocessing.geometry(*views[-2:])]).astype(np.int32)
    pixels = np.concatenate([image.ravel() for image in sources])
    result = resize_and_normalize(
        pixels, table, preprocessing.crop, preprocessing.interpolation, preprocessing.mean, preprocessing.std
    )

    assert result.dtype == np.float16 and result.strides[1] == 2
    for output, source, orientation in zip(result, sources, orientations, strict=True):
        image = Image.fromarray(source)
        image.getexif()[0x0112] = int(orientation)
        actual = (output.transpose(1, 2, 0) * np.array(preprocessing.std) + preprocessing.mean) * 255
        oriented = ImageOps.exif_transpose(image)
        width, height, left, top = preprocessing.geometry(*oriented.size)
        # One axis at a time, because Pillow's own order depends on the shape and on its version.
        horizontal_pass = oriented.resize((width, oriented.height), INTERPOLATIONS[interpolation])
        expected = np.asarray(horizontal_pass.resize((width, height), INTERPOLATIONS[interpolation]))
        error = np.abs(actual - expected[top : top + preprocessing.crop, left : left + preprocessing.crop])
        assert error.max() < 1.1 and np.quantile(error, 0.95) < 0.1  # A tie may round either way.
