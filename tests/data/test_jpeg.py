import pytest

from tensorcore.data.jpeg import parse_baseline_header
from tests.data.samples import encode_image, iter_mutations, make_exif, make_image

RGB_IMAGE = make_image(64, 48)


@pytest.mark.parametrize("subsampling", [0, 1, 2])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_parses_baseline_files(mode, subsampling):
    options = {"subsampling": subsampling} if mode == "RGB" else {}
    assert parse_baseline_header(encode_image(RGB_IMAGE.convert(mode), "JPEG", **options) + b"trailer") == (64, 48, 1)


@pytest.mark.parametrize("endian", "<>")
@pytest.mark.parametrize(("tag", "orientation"), [(0, 1), (3, 3), (8, 8), (9, 1)])
def test_parses_exif_orientation(endian, tag, orientation):
    tags = make_exif(tag)
    tags.endian = endian
    assert parse_baseline_header(encode_image(RGB_IMAGE, "JPEG", exif=tags)).orientation == orientation


UNSUPPORTED_FILES = {
    "png": encode_image(RGB_IMAGE),
    "progressive": encode_image(RGB_IMAGE, "JPEG", progressive=True),
    "cmyk": encode_image(RGB_IMAGE.convert("CMYK"), "JPEG"),
    "stored as rgb": encode_image(RGB_IMAGE, "JPEG", keep_rgb=True),
    "xmp orientation": encode_image(RGB_IMAGE, "JPEG", xmp=b'<x tiff:Orientation="6"/>'),
    "truncated": encode_image(RGB_IMAGE, "JPEG", comment=b"\xff\xd9")[:-50],
    "no scan": encode_image(RGB_IMAGE, "JPEG").partition(b"\xff\xda")[0] + b"\xff\xd9",
}


@pytest.mark.parametrize("variant", UNSUPPORTED_FILES)
def test_unsupported_files_have_no_header(variant):
    assert parse_baseline_header(UNSUPPORTED_FILES[variant]) is None


def test_fuzzed_headers():
    headers = list(
        map(
            parse_baseline_header,
            iter_mutations(encode_image(RGB_IMAGE, "JPEG", exif=make_exif(6)), 3000, prefix_bytes=250),
        )
    )
    assert None in headers and all(1 <= header.orientation <= 8 for header in headers if header)
