"""What the OpenCL target hands to its runtime."""

from __future__ import annotations

import json
from typing import NamedTuple

# A queue's status buffer has these words, and then its fault record.
FAULT_LOCK, PRINT_USED, PRINT_CAPACITY, FAULT_RECORD = range(4)
# The site in the record of a thread that cannot go on. Its one value is 1 if it was spinning.
STUCK = 0


class Image(NamedTuple):
    """The kernel takes a buffer and an offset in bytes for each address, each other parameter, and then `hidden`.

    If "numbers" is hidden, the offsets and the other parameters are there instead, each in a word.
    """

    source: str
    entry: str
    hidden: list[str]  # Some of "numbers", "workspace", "tables", "status", "printed", "number" and "shared".
    narrowed: list[int]  # The 64-bit parameters that are passed in 32 bits.
    features: list[str]  # What the device must have.
    exchange_bytes: int  # The local memory that warps and votes go through, beside the kernel's own.
    private_bytes: int  # Of each thread's arrays.
    tables: bytes

    def pack(self) -> bytes:
        return json.dumps(self[:-1]).encode() + b"\n" + self.tables

    @staticmethod
    def unpack(data: bytes) -> Image:
        header, _, tables = data.partition(b"\n")
        return Image._make([*json.loads(header), tables])
