"""Runs the CUDA target's own LLVM code on the host, one thread at a time, so that its passes are tested with no GPU.

It serves kernels with no shared memory, collectives or atomics.
"""

import ctypes
import re
import struct

import numpy as np

from gridwork.core import plan as layout
from gridwork.runtime import messages
from gridwork.runtime.cpu.queues import load_object
from gridwork.targets import parse_target
from gridwork.targets.cuda.emitter import Emitter
from gridwork.targets.llvm import toolchain

_REGISTERS = [f"{name}.{axis}" for name in ("ctaid", "tid", "nctaid", "ntid") for axis in "xyz"]
_TYPES = {"f32": ctypes.c_float, "f64": ctypes.c_double}


def _for_host(text):
    def read(found):
        return f"load i32, ptr getelementptr (i32, ptr @registers, i64 {_REGISTERS.index(found[1])})"

    text = re.sub(r", !dbg !\d+| !dbg !\d+", "", text)
    text = re.sub(r"call range\([^)]*\) i32 @llvm.nvvm.read.ptx.sreg.([\w.]+)\(\)", read, text)
    text = re.sub(r'call i32 asm sideeffect "mov.u32 \$0, %([\w.]+);".*', read, text)
    text = re.sub(r'call \w+ asm sideeffect "mov.b\d+ \$0, \$1;", "[^"]*"\(([^)]*)\).*', r"freeze \1", text)
    text = re.sub(r'asm "cvt.rzi.([su])(\d+).(f\d+) [^(]*(\([^)]*\)).*', r"@llvm.fpto\1i.sat.i\2.\3\4", text)
    text = re.sub(r"call void asm sideeffect .*%globaltimer_lo.*", "", text)
    text = re.sub(r'call void asm sideeffect "exit;.*\n.*unreachable', "ret void", text)
    text = re.sub(r"define ptx_kernel void @\w+", "define void @run", text)
    assert not re.search(r' asm (sideeffect )?"[^"]|@llvm.nvvm', text), "this kernel needs a GPU"
    return f"@registers = global [12 x i32] zeroinitializer\n{text}"


def run_as_cuda(kernel, grid, block, *args):
    """Launch on NumPy arrays, and raise its fault if it has one. Give the specialisation."""
    grid, block = ((*np.atleast_1d(size).tolist(), 1, 1)[:3] for size in (grid, block))
    arguments, keywords = kernel._take(args, {})
    variant = kernel._find(arguments, keywords, parse_target("cuda:sm_90"), grid, block)
    function, _, options = variant._inputs
    machine = toolchain.machine(toolchain.binding().get_process_triple(), "", "", jit=True)
    module = toolchain.optimise(_for_host(Emitter(function, options).module()), machine, speed_level=2)
    engine = load_object(machine.emit_object(module))

    record, status = (ctypes.c_uint64 * messages.fault_words())(), (ctypes.c_uint64 * layout.STATUS_WORDS)()
    status[layout.FAULT_RECORD] = ctypes.addressof(record)
    types = [_TYPES.get(str(dtype), ctypes.c_int64) for dtype in (*variant._plan.parameters, None, None, None)]
    run = ctypes.CFUNCTYPE(None, *types)(engine.get_function_address("run"))
    registers = (ctypes.c_char * 48).from_address(engine.get_global_value_address("registers"))
    number = messages.register(variant._plan)
    for z, y, x, k, j, i in np.ndindex(*grid[::-1], *block[::-1]):
        struct.pack_into("12i", registers, 0, x, y, z, i, j, k, *grid, *block)
        run(*arguments.values, 0, ctypes.addressof(status), number)
    if status[layout.FAULT_LOCK]:
        raise messages.fault_from(list(record))
    return variant
