import pytest
from PIL import Image

from tensorcore.data import nvjpeg
from tensorcore.data.image_files import ImageFile
from tests.data.samples import encode_image


@pytest.mark.parametrize(
    "size, batch_size, has_engine, thread_count, expected",
    [
        ((4000, 3000), 256, False, 16, False),
        ((4000, 3000), 256, True, 16, True),
        ((4000, 3000), 256, False, 2, True),
        ((500, 375), 256, False, 16, True),
        ((500, 375), 8, False, 16, False),
    ],
)
def test_pillow_is_chosen_over_single_threaded_huffman_decoding(
    monkeypatch, size, batch_size, has_engine, thread_count, expected
):
    monkeypatch.setattr(nvjpeg, "has_jpeg_engine", lambda: has_engine)
    monkeypatch.setattr(nvjpeg, "THREAD_COUNT", thread_count)
    sample = [ImageFile("photo.jpg", encode_image(Image.new("L", size), "JPEG")), ImageFile("empty.jpg", b"")]
    assert nvjpeg.is_nvjpeg_faster(sample, batch_size) == expected
