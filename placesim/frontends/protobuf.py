"""Helpers that tell protobuf files apart without their schemas, which are in optional packages."""

import io
from typing import Any, BinaryIO

from placesim.errors import PlacesimError

_MOST_FIELDS = 1000
_VARINT, _LENGTH_DELIMITED = 0, 2


def top_level_fields(stream: BinaryIO) -> set[int]:
    """Return the numbers of a model's fields, as far as the bytes are protobuf.

    ONNX and Core ML models both open with a small version number as field 1.
    """
    stream.seek(0)
    if _read_varint(stream) != 1 << 3 or not 0 < (_read_varint(stream) or 0) < 32:
        return set()
    fields = {1}
    for _ in range(_MOST_FIELDS):
        tag, value = _read_varint(stream), _read_varint(stream)
        if tag is None or value is None or tag & 7 not in (_VARINT, _LENGTH_DELIMITED):
            break
        fields.add(tag >> 3)
        if tag & 7 == _LENGTH_DELIMITED:
            stream.seek(min(value, 2**40), io.SEEK_CUR)
    return fields


def parse_message(message: Any, data: bytes, damaged: str) -> Any:
    """Parse bytes as a class of protobuf message, or raise `damaged` if they are not one."""
    from google.protobuf.message import DecodeError

    try:
        return message.FromString(data)
    except (DecodeError, UnicodeDecodeError) as error:
        too_deep = "the model is nested too deeply: protobuf's limit is 100 messages"
        raise PlacesimError(too_deep if "depth" in str(error).lower() else damaged) from None


def _read_varint(stream: BinaryIO) -> int | None:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            return None
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    return None
