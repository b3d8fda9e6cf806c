"""Loads a launcher's code by way of the cache. Its addresses differ in each process, so it reads them from a table."""

from __future__ import annotations

import ctypes
import re
from typing import Any

from gridwork.jit import cache
from gridwork.jit.launch.native.words import TABLE
from gridwork.runtime.cpu import queues as cpu
from gridwork.targets.llvm import toolchain

# A pointer; or a number that is compared, and is large enough to be one.
_ADDRESS = re.compile(r"inttoptr \(i64 (\d+) to ptr\)|(?<=, )(\d{10,18})$")


def load(text: str) -> Any:
    """LLVM's engine for a module, which must outlive the use of its code."""
    places: dict[int, int] = {}
    lines: list[str] = []

    def read(found: re.Match[str]) -> str:
        name, place = f"%address{len(lines)}", places.setdefault(int(found[1] or found[2]), len(places))
        entry = f"ptr getelementptr (i64, ptr @{TABLE}, i64 {place})"
        lines.append(f"{name} = load {'ptr' if found[1] else 'i64'}, {entry}")
        return name

    for line in text.splitlines():
        is_fixed = " = phi " in line or not re.search(r" = icmp \w+ i64 |inttoptr \(", line)
        lines.append(line if is_fixed else _ADDRESS.sub(read, line))
    portable = "\n".join([f"@{TABLE} = global [{len(places) + 1} x i64] zeroinitializer", *lines])
    key = cache.key_of("launcher", toolchain.host_triple(), portable)
    engine = cpu.load_object(cache.fetch(key, lambda: toolchain.host_object(portable)))
    (ctypes.c_uint64 * len(places)).from_address(engine.get_global_value_address(TABLE))[:] = list(places)
    return engine
