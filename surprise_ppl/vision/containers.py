"""Whether a video file has been cut short, judged from the structure of its container.

FFmpeg reads most containers up to the cut without reporting it. Most are a series of records that state
their own length, so a cut leaves a last record that runs past the end of the file. Others have a closing
mark, or frames of a fixed size.
"""

import struct
from collections.abc import Callable
from mmap import ACCESS_READ, mmap
from pathlib import Path

# The length of the record at an offset, or None if the bytes there are not a record.
type RecordLength = Callable[[mmap, int], int | None]

_MP4_BOXES = (b"moov", b"mdat", b"moof", b"mfra")
_ASF_OBJECTS = (b"\x30\x26\xb2\x75", b"\x36\x26\xb2\x75")  # how the header's and the data's GUIDs begin
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


def is_cut_short(path: Path, container: str, last_packet: tuple[int, int]) -> bool:
    """`container` is FFmpeg's name for the format, and `last_packet` the offset and size of the last one."""
    with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
        try:
            return _is_cut_short(data, container, *last_packet)
        except IndexError, struct.error:  # The file ends inside a record's header.
            return True


def _is_cut_short(data: mmap, container: str, last_offset: int, last_size: int) -> bool:
    match container:
        case "mov":
            return _overruns(data, _mp4_box)
        case "matroska":
            return _overruns(data, _matroska_element)
        case "avi":
            return _overruns(data, _riff_chunk)
        case "asf":
            return _overruns(data, _asf_object)
        case "mxf":
            return _overruns(data, _mxf_triplet)
        case "flv":
            return _overruns(data, _flv_tag, last_offset)
        case "mpeg":
            return _overruns(data, _mpeg_packet, last_offset)
        case "ivf":
            return _overruns(data, lambda data, at: 12 + _number(data, at, "<I"), last_offset)
        case "mpegts":  # Packets are 188, 192 or 204 bytes apart, and each has the sync byte 0x47.
            layouts = ((188, 188), (188, 192), (204, 204))
            return not any(data[-last] == data[-last - step] == 0x47 for last, step in layouts)
        case "yuv4mpegpipe" | "dv":
            return last_offset + last_size != len(data)
        case "gif":
            return not _has_gif_trailer(data)
        case "ogg":
            return not _has_last_ogg_page(data)
        case "apng":
            return data.rfind(b"\0\0\0\0IEND", last_offset) < 0
        case "mjpeg" | "jpeg_pipe":
            return data.rfind(b"\xff\xd9", last_offset) < 0
        case "nut":  # The file ends with the length of its index, which begins with "NX".
            index = len(data) - _number(data, len(data) - 12, ">Q")
            return index < 0 or data[index : index + 2] != b"NX"
        case "swf":
            return data[:3] == b"FWS" and _number(data, 4, "<I") > len(data)
    return False


def _overruns(data: mmap, length: RecordLength, at: int = 0) -> bool:
    """Whether the records from `at` run past the end. Padding and vendors' trailers are not records."""
    while at < len(data) and (step := length(data, at)):
        at += step
    return at > len(data)


def _number(data: mmap, at: int, layout: str) -> int:
    return struct.unpack_from(layout, data, at)[0]


def _mp4_box(data: mmap, at: int) -> int | None:
    kind, size = data[at + 4 : at + 8], int.from_bytes(data[at : at + 4])
    size = _number(data, at + 8, ">Q") if size == 1 else size
    if kind == b"moof" and at + size + 8 > len(data):  # A fragment's header needs its data.
        return size + 8
    return size if kind in _MP4_BOXES or at + size <= len(data) else None


def _matroska_element(data: mmap, at: int) -> int | None:
    """An element's ID and size each give their own width by their leading zero bits."""
    id_width = 9 - data[at].bit_length()
    if id_width > 4 or (width := 9 - data[at + id_width].bit_length()) > 8:
        return None
    header, unknown = id_width + width, 2 ** (7 * width) - 1
    size = int.from_bytes(data[at + id_width : at + header]) & unknown
    if size == unknown:  # A live recording states no size for its outer elements, so step inside.
        return header
    if data[at : at + 4] == _MATROSKA_SEGMENT and at + header + size <= len(data):
        return None
    return header + size


def _riff_chunk(data: mmap, at: int) -> int | None:
    if data[at : at + 4] != b"RIFF" or (size := _number(data, at + 4, "<I")) == 2**32 - 1:
        return None  # A file that was written to a pipe states no size.
    return 8 + size


def _asf_object(data: mmap, at: int) -> int | None:
    return _number(data, at + 16, "<Q") if data[at : at + 4] in _ASF_OBJECTS else None


def _mxf_triplet(data: mmap, at: int) -> int | None:
    if data[at] != 0x06:
        return None
    if (size := data[at + 16]) < 128:
        return 17 + size
    return 17 + size - 128 + int.from_bytes(data[at + 17 : at + 17 + size - 128])


def _flv_tag(data: mmap, at: int) -> int | None:
    return 15 + (_number(data, at, ">I") & 0xFFFFFF) if data[at] in (8, 9, 18) else None


def _mpeg_packet(data: mmap, at: int) -> int | None:
    if data[at : at + 3] != b"\0\0\1" or data[at + 3] < 0xBA:
        return None
    if data[at + 3] == 0xBA:  # This is a pack's header, in the form of MPEG-2 or of MPEG-1.
        return 14 + (data[at + 13] & 7) if data[at + 4] & 0x40 else 12
    return 6 + _number(data, at + 4, ">H")


def _has_gif_trailer(data: mmap) -> bool:
    def palette(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    at = 13 + palette(data[10])
    while data[at] in b",!":  # These bytes begin an image and an extension.
        at += 11 + palette(data[at + 9]) if data[at] == ord(",") else 2
        while data[at]:
            at += 1 + data[at]
        at += 1
    return data[at] == ord(";")


def _has_last_ogg_page(data: mmap) -> bool:
    at = data.rfind(b"OggS\0", 0)
    segments, ends_stream = data[at + 26], data[at + 5] & 4
    return bool(ends_stream) and at + 27 + segments + sum(data[at + 27 : at + 27 + segments]) <= len(data)
