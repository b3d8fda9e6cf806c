"""Runs LLVM. No global option is ever set, since Numba may share the process."""

from __future__ import annotations

import functools
from typing import Any


@functools.cache
def binding() -> Any:
    """llvmlite, which is slow to import, and not needed when compiled PTX is in the cache."""
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@functools.cache
def machine(triple: str, cpu: str, features: str, jit: bool = False, is_quick: bool = False) -> Any:
    target = binding().Target.from_triple(triple)
    return target.create_target_machine(cpu=cpu, features=features, opt=0 if is_quick else 3, jit=jit)


def host_triple() -> str:
    """For code that this process loads."""
    triple = binding().get_process_triple()
    return triple + "-elf" * ("windows" in triple)


def host_object(text: str) -> bytes:
    """Code for this process, lightly optimised, for what does little but call and compare."""
    host = machine(host_triple(), "", "", jit=True)
    return host.emit_object(optimise(text, host, speed_level=1))


def parse(text: str, context: Any) -> Any:
    """A module that only its context frees. In a reference cycle, as after Ctrl-C, the context may go first."""
    module = binding().parse_assembly(text, context)
    module._owned = True
    return module


def parse_for(text: str, target_machine: Any) -> Any:
    header = f'target triple = "{target_machine.triple}"\ntarget datalayout = "{target_machine.target_data}"\n'
    # A context of its own is freed with the module; the global one would keep every constant for ever.
    module = parse(header + text, binding().create_context())
    module.verify()
    return module


def optimise(text: str, target_machine: Any, speed_level: int) -> Any:
    """Level 0 only turns slots on the stack into values, and tidies branches."""
    llvm, module = binding(), parse_for(text, target_machine)
    options = llvm.create_pipeline_tuning_options(speed_level=speed_level)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    builder = llvm.create_pass_builder(target_machine, options)
    manager = builder.getModulePassManager()
    if not speed_level:
        manager.add_sroa_pass()
        manager.add_simplify_cfg_pass()
    try:
        manager.run(module, builder)
    finally:  # llvmlite never frees one, since another base's `_dispose` comes first.
        llvm.NewPassManager._dispose(manager)
        manager.detach()
    return module
