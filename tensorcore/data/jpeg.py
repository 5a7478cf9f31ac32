"""Parses enough of a JPEG header to determine whether nvJPEG and Pillow decode the file to the same image."""

import struct
from typing import NamedTuple

# The second byte of each marker.
_SOF0 = 0xC0  # start of a baseline frame
_DHT = 0xC4  # Huffman tables
_DQT = 0xDB  # quantisation tables
_DRI = 0xDD  # restart interval
_APP0 = 0xE0
_APP1 = 0xE1  # EXIF or XMP
_APP14 = 0xEE  # Adobe's colour transform
_COM = 0xFE  # comment
_MARKERS_BEFORE_FRAME = frozenset([*range(_APP0, _APP0 + 16), _DQT, _DHT, _DRI, _COM])

_START_OF_IMAGE = b"\xff\xd8"
_START_OF_SCAN = b"\xff\xda"
_END_OF_IMAGE = b"\xff\xd9"
_SAMPLING_FACTORS = (b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")  # greyscale, 4:4:4, 4:2:2 and 4:2:0
_ORIENTATION_TAG = 0x0112
_TIFF_SHORT_TYPE = 3
_MAX_SEGMENT_COUNT = 200

_unpack_segment_header = struct.Struct(">BBH").unpack_from
_unpack_frame_header = struct.Struct(">BHH").unpack_from


class JpegHeader(NamedTuple):
    width: int
    height: int
    orientation: int
    """The EXIF orientation, 1 to 8. 1 is the identity."""


def parse_baseline_header(content: bytes) -> JpegHeader | None:
    """Return the header of a complete, baseline, 8-bit JPEG in greyscale or YCbCr, and None for any other file."""
    if not content.startswith(_START_OF_IMAGE):
        return None
    segment_stop = len(_START_OF_IMAGE)
    orientation = None
    has_xmp_orientation = False
    try:
        for _ in range(_MAX_SEGMENT_COUNT):
            prefix, marker, segment_bytes = _unpack_segment_header(content, segment_stop)
            payload_start = segment_stop + 4
            segment_stop += 2 + segment_bytes
            if prefix != 0xFF or marker not in _MARKERS_BEFORE_FRAME:
                break
            if marker == _APP1 and content.startswith(b"Exif\0\0", payload_start):
                orientation = orientation or _parse_exif_orientation(content[payload_start + 6 : segment_stop])
            elif marker == _APP1:
                has_xmp_orientation |= content.find(b"tiff:Orientation", payload_start, segment_stop) >= 0
            elif marker == _APP14 and content[payload_start + 11 : payload_start + 12] == b"\0":  # RGB or CMYK
                return None
        bit_depth, height, width = _unpack_frame_header(content, payload_start)
    except (struct.error, KeyError):
        return None
    components = content[payload_start + 6 : segment_stop]  # Each has an id, sampling factors and a table index.
    if (prefix, marker, bit_depth) != (0xFF, _SOF0, 8):
        return None
    if components[1::3] not in _SAMPLING_FACTORS or components[::3] == b"RGB":
        return None
    is_complete = 0 < content.find(_START_OF_SCAN, segment_stop) < content.rfind(_END_OF_IMAGE, segment_stop)
    if not is_complete or (has_xmp_orientation and orientation is None):
        return None
    return JpegHeader(width=width, height=height, orientation=orientation if orientation and orientation <= 8 else 1)


def _parse_exif_orientation(tiff: bytes) -> int | None:
    byte_order = {b"II": "<", b"MM": ">"}[tiff[:2]]
    (ifd_offset,) = struct.unpack_from(byte_order + "I", tiff, 4)
    (entry_count,) = struct.unpack_from(byte_order + "H", tiff, ifd_offset)
    for entry_index in range(entry_count):
        entry_offset = ifd_offset + 2 + 12 * entry_index
        tag, field_type, _, short_value, _ = struct.unpack_from(byte_order + "HHIHH", tiff, entry_offset)
        if tag == _ORIENTATION_TAG:
            (long_value,) = struct.unpack_from(byte_order + "I", tiff, entry_offset + 8)
            return int(short_value if field_type == _TIFF_SHORT_TYPE else long_value)
    return None
