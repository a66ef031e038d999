"""Element types and the bytes that they take."""

import struct
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class DType:
    """An element type. A block format stores `shared_bits` once for every `block` elements."""

    bits: int
    block: int = 1
    shared_bits: int = 0

    def size_bytes(self, elements: int) -> int:
        """Return the packed size of `elements` values, rounded up to whole blocks and bytes."""
        blocks = (elements + self.block - 1) // self.block
        return (blocks * (self.block * self.bits + self.shared_bits) + 7) // 8


DTYPES: dict[str, DType] = {
    "bool": DType(8),
    **{f"int{bits}": DType(bits) for bits in (2, 4, 8, 16, 32, 64)},
    **{f"uint{bits}": DType(bits) for bits in (1, 2, 3, 4, 6, 8, 16, 32, 64)},
    **{f"fp{bits}": DType(bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": DType(bits) for bits in (32, 64, 128)},
    "bf16": DType(16),
    **dict.fromkeys(("fp4_e1m2", "fp4_e2m1", "hifloat4"), DType(4)),
    **dict.fromkeys(("fp6_e2m3", "fp6_e3m2"), DType(6)),
    **dict.fromkeys(("fp8_e4m3", "fp8_e5m2", "fp8_e8m0", "hifloat8"), DType(8)),
    # Tenstorrent's block floats: sixteen values share one 8-bit exponent.
    "bfp8_b": DType(8, block=16, shared_bits=8),
    "bfp4_b": DType(4, block=16, shared_bits=8),
    # Class labels and other values that are not numbers, counted as one reference each.
    "object": DType(64),
}
_STRUCT_CODES = {
    **{"bool": "?", "bf16": "f", "fp16": "e", "fp32": "f", "fp64": "d"},
    **{"int8": "b", "int16": "h", "int32": "i", "int64": "q"},
    **{"uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q"},
}


def is_float(dtype: str) -> bool:
    """Return whether a dtype is an IEEE-like float or a block float."""
    return dtype.startswith(("fp", "bf"))


def unpack_elements(data: bytes, dtype: str) -> tuple[int | float, ...]:
    """Return the numbers in little-endian bytes, or none for a packed dtype or a partial one."""
    if dtype not in _STRUCT_CODES or len(data) % DTYPES[dtype].size_bytes(1):
        return ()
    if dtype == "bf16":  # It is the upper half of an fp32.
        data = b"".join(bytes(2) + data[at : at + 2] for at in range(0, len(data), 2))
    return tuple(number for (number,) in struct.iter_unpack(f"<{_STRUCT_CODES[dtype]}", data))
