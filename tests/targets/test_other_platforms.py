"""CPU code for the systems that CI cannot run: it is emitted, and needs only symbols that each process there has."""

import math
import struct
import types

import llvmlite.binding as llvm
import numpy as np
import pytest

import gridwork as gw
from gridwork.targets import cpu

pytestmark = pytest.mark.no_ptxas

AVX2 = "+avx2,+f16c,+fma"
PLATFORMS = {
    "x86_64-pc-windows-msvc": ("haswell", AVX2),
    "aarch64-pc-windows-msvc": ("cortex-a76", "+neon"),
    "x86_64-apple-darwin23.0.0": ("nehalem", "+sse4.2"),  # As under Rosetta, with no AVX and no FMA.
    "arm64-apple-darwin23.0.0": ("apple-m1", ""),
    "aarch64-unknown-linux-gnu": ("neoverse-n1", "+neon"),
}
STANDARD_C = {"memset", "memcpy", "memmove", "fma", "fmaf"}
ALSO_IN_EVERY_PROCESS = {"pc": {"__chkstk"}, "apple": {"bzero", "__bzero"}, "unknown": set()}  # ntdll and libSystem.


def functions(x):
    v = x[gw.global_idx.x]
    whole = math.floor(v) + math.ceil(v) + math.trunc(v) + round(v)
    x[gw.global_idx.x] = whole + math.exp(v) + math.sqrt(v) + gw.fma(v, v, v)


def integers(x, small):
    """Its spills take more than a page of stack, which Windows probes."""
    i = gw.global_idx.x
    a, b = x[i], x[i + 1]
    x[i] = a // b + a % b + gw.mulhi(a, b) + gw.clz(a) + a.bit_count() + gw.i64(gw.f32(gw.u64(a)))
    small[i] //= small[i + 1]


def narrow_floats(half, brain):
    i = gw.global_idx.x
    half[i], brain[i] = half[i] * gw.f16(brain[i]), gw.f64(half[i])


def cooperation(x, counts):
    tile, own = gw.shared(gw.f32, 256), gw.local(gw.f32, 3000)
    for j in range(len(own)):
        own[j] = 0
    tile[gw.thread_idx.x] = own[counts[gw.thread_idx.x]]
    total = gw.block.sum(tile[255 - gw.thread_idx.x])
    gw.atomic.add(x, counts[0], total)
    gw.grid.sync()
    assert gw.atomic.max(counts, 1, 2) < 9, f"{total}"
    print(total)


def product(a, b, out):
    gw.block.matmul(a, b, out)


def examples(*dtypes, shape=8):
    return [np.zeros(shape, dtype) for dtype in dtypes]


KERNELS = [
    (functions, examples(gw.f32)),
    (functions, examples(gw.f64)),
    (integers, examples(gw.i64, gw.u8)),
    (narrow_floats, examples(gw.f16, gw.bf16)),
    (cooperation, examples(gw.f32, gw.i32)),
    (product, examples(gw.f32, gw.f32, gw.f32, shape=(8, 8))),
]


def name_at(image, start):
    return image[start : image.index(0, start)].decode()


def elf_symbols(image):
    """Each symbol's name, and whether the file defines it."""
    (start,), (size, count) = struct.unpack_from("<Q", image, 40), struct.unpack_from("<HH", image, 58)
    sections = [struct.unpack_from("<4xI16xQQI", image, start + number * size) for number in range(count)]
    _, offset, length, link = next(section for section in sections if section[0] == 2)
    entries = struct.iter_unpack("<I2xH16x", image[offset + 24 : offset + length])
    return {name_at(image, sections[link][1] + name): section != 0 for name, section in entries}


def mach_symbols(image):
    place = 32
    while (command := struct.unpack_from("<6I", image, place))[0] != 2:
        place += command[1]
    offset, count, names = command[2:5]
    entries = struct.iter_unpack("<IxB10x", image[offset : offset + 16 * count])
    return {name_at(image, names + name).removeprefix("_"): section != 0 for name, section in entries}


@pytest.fixture(params=PLATFORMS)
def triple(request, monkeypatch):
    """LLVM says that the process runs there."""
    model, features = PLATFORMS[request.param]
    monkeypatch.setattr(llvm, "get_process_triple", lambda: request.param)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: model)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: types.SimpleNamespace(flatten=lambda: features))
    monkeypatch.setattr(cpu, "_describe", cpu._describe.__wrapped__)
    monkeypatch.setattr("gridwork.core.settings.cache_folder", lambda: None)
    return request.param


def test_code_needs_no_unknown_symbol(triple):
    for function, arguments in KERNELS:
        image = gw.kernel(function).compile(*arguments, target=f"cpu:{PLATFORMS[triple][0]}")._binary.image
        symbols = mach_symbols(image) if "apple" in triple else elf_symbols(image)
        assert all(symbols[name] for name in ("run", "interrupt", "stop_address"))
        needed = {name for name, is_defined in symbols.items() if not is_defined}
        assert needed <= STANDARD_C | ALSO_IN_EVERY_PROCESS[triple.split("-")[1]], function.__name__
