from contextlib import closing

import numpy as np
import pytest

from tensorcore.data import Preprocessing
from tensorcore.data.image_files import ImageFile
from tensorcore.data.images import iter_image_batches
from tensorcore.data.nvjpeg import get_nvjpeg_unavailable_reason
from tests.data.samples import encode_image, make_exif, make_image

pytestmark = pytest.mark.gpu
PREPROCESSING = Preprocessing(72, 64, "bicubic")


def concatenate_batches(batches, to_host):
    batches = list(batches)
    images = np.concatenate([to_host(batch.images)[: len(batch.names)] for batch in batches]).astype(np.float32)
    names = [name for batch in batches for name in batch.names]
    return names, images, [file for batch in batches for file in batch.skipped_files]


@pytest.mark.parametrize("apply_exif", [True, False])
@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_mixed_files_match_pillow(batch_size, apply_exif):
    if reason := get_nvjpeg_unavailable_reason():
        pytest.skip(reason)
    from tensorcore.data.gpu_images import GpuDecoder

    valid_jpeg = encode_image(make_image(200, 150), "JPEG")
    huffman_table_offset = valid_jpeg.index(b"\xff\xc4")
    contents = [
        encode_image(make_image(90 + 37 * n, 301 - 20 * n, n), "JPEG", quality=95, subsampling=n % 3, exif=make_exif(n))
        for n in range(1, 9)
    ]
    contents += [
        *(b"", b"text", valid_jpeg[:-200], valid_jpeg[:huffman_table_offset] + b"\xff\xd9", valid_jpeg),
        encode_image(make_image().convert("L"), "JPEG"),
        encode_image(make_image().convert("CMYK"), "JPEG"),
        encode_image(make_image(), "JPEG", progressive=True),
        encode_image(make_image(), "JPEG", keep_rgb=True),
        encode_image(make_image(1, 1), "JPEG"),
        encode_image(make_image(33, 32), "JPEG", quality=95, subsampling=0),
        encode_image(make_image(), exif=make_exif(6)),
        *[encode_image(make_image(8000, 6000), "JPEG")] * 2,
    ]
    files = [ImageFile(str(n), content) for n, content in enumerate(contents * 2)]
    with closing(GpuDecoder(PREPROCESSING, batch_size, apply_exif)) as decoder:
        names, images, skipped = concatenate_batches(decoder.iter_batches(files), lambda array: array.get())
    expected_names, expected, expected_skipped = concatenate_batches(
        iter_image_batches(files, PREPROCESSING, 8, apply_exif), np.asarray
    )
    assert (names, skipped) == (expected_names, expected_skipped) and len(skipped) == 8
    mean_errors = np.abs(images - expected).mean(axis=(1, 2, 3)) * 255 * max(PREPROCESSING.std)
    assert (mean_errors < 1.5).all(), dict(zip(names, mean_errors, strict=True))


def test_batches_equal_host_batches_without_nvjpeg():
    from tensorcore.data.gpu_images import GpuDecoder

    contents = [encode_image(make_image(90 + n, 80, n), "JPEG", exif=make_exif(n % 8 + 1)) for n in range(20)] + [
        b"text"
    ]
    files = [ImageFile(str(n), content) for n, content in enumerate(contents * 20)]
    with closing(GpuDecoder(PREPROCESSING, 128, use_nvjpeg=False)) as decoder:
        actual = concatenate_batches(decoder.iter_batches(files), lambda array: array.get())
    np.testing.assert_equal(actual, concatenate_batches(iter_image_batches(files, PREPROCESSING, 8), np.asarray))
