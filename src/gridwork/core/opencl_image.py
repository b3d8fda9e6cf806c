"""What the OpenCL target hands to its runtime."""

from __future__ import annotations

import json
from typing import NamedTuple

# A queue's status buffer has these words, and then its fault record.
FAULT_LOCK, PRINT_USED, PRINT_CAPACITY, FAULT_RECORD = range(4)
# The site in the record of a thread that cannot go on. Its first value is one of the reasons.
STUCK = 0
AT_A_BARRIER, SPINNING, AT_THE_ROLL_CALL = range(3)  # After the last come the blocks that started, and all of them.
# The 32-bit words of a roll call. If it was closed before all had signed in, the second says how many had.
ROLL_SIGNED, ROLL_PRESENT, ROLL_PATIENCE, ROLL_IS_TRIAL, ROLL_WORDS = range(5)


class Image(NamedTuple):
    """The kernel takes a buffer and an offset in bytes for each address, each other parameter, and then `hidden`.

    If "numbers" is hidden, the offsets and the other parameters are there instead, each in a word.
    """

    source: str
    entry: str
    hidden: list[str]  # Of "numbers", "workspace", "tables", "status", "printed", "number", "shared" and "roll".
    narrowed: list[int]  # The 64-bit parameters that are passed in 32 bits.
    features: list[str]  # What it asks of the device.
    exchange_bytes: int  # The local memory that warps and votes go through, beside the kernel's own.
    private_bytes: int  # Of each thread's arrays.
    tables: bytes

    def pack(self) -> bytes:
        return json.dumps(self[:-1]).encode() + b"\n" + self.tables

    @staticmethod
    def unpack(data: bytes) -> Image:
        header, _, tables = data.partition(b"\n")
        return Image._make([*json.loads(header), tables])
