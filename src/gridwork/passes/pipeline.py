"""The passes, in order."""

from typing import Any

from gridwork.core.expression import Expression
from gridwork.core.plan import LaunchPlan, Site
from gridwork.core.target import Options, Target
from gridwork.ir.nodes import Function, PointerType
from gridwork.ir.ops import can_fail
from gridwork.ir.verifier import verify
from gridwork.passes.analyses.features import needed_features
from gridwork.passes.analyses.lane_axis import choose_lanes
from gridwork.passes.analyses.launch_facts import LaunchFacts
from gridwork.passes.analyses.pointers import exposed_parameters, read_parameters, written_parameters
from gridwork.passes.analyses.stale_allocations import refuse_stale_allocations
from gridwork.passes.analyses.trip_counts import loop_nests
from gridwork.passes.lower.contraction import contract
from gridwork.passes.lower.local_memory import share_local_memory
from gridwork.passes.lower.packing import pack
from gridwork.passes.lower.precision import choose_precision
from gridwork.passes.lower.proxy_fences import fence_before_arrivals
from gridwork.passes.lower.shared_memory import plan_shared_memory, plan_workspace
from gridwork.passes.lower.tensor_maps import plan_tensor_maps
from gridwork.passes.optimise.assumptions import assume_limits, assume_one_axis, assume_small_factors
from gridwork.passes.optimise.buffered_adds import mark_buffered_adds
from gridwork.passes.optimise.dead_code import remove_dead_code
from gridwork.passes.optimise.group_adds import group_adds
from gridwork.passes.optimise.group_checks import end_threads_at_checks, group_checks
from gridwork.passes.optimise.hoist_checks import hoist_checks
from gridwork.passes.optimise.if_conversion import convert_short_branches
from gridwork.passes.optimise.inductions import rewrite_inductions
from gridwork.passes.optimise.narrowing import narrow_integers
from gridwork.passes.optimise.near_gathers import mark_near_gathers
from gridwork.passes.optimise.overwrites import order_overwrites
from gridwork.passes.optimise.own_rows import follow_own_rows
from gridwork.passes.optimise.read_only import mark_read_only
from gridwork.passes.optimise.rematerialise import rematerialise
from gridwork.passes.optimise.saturation import saturate_early
from gridwork.passes.optimise.short_rows import fix_short_strides
from gridwork.passes.optimise.simplify import simplify
from gridwork.passes.optimise.unrolling import unroll_for_registers, unroll_for_speed, unroll_short_loops
from gridwork.passes.optimise.waiting import merge_barriers, spinning_loops
from gridwork.passes.optimise.whole_warps import mark_whole_warps
from gridwork.passes.optimise.wide_accesses import widen_accesses
from gridwork.passes.optimise.wide_loops import widen_loops


def fix_roundings(function: Function, target: Target) -> None:
    """Decide how each float is rounded. This comes first, and the interpreter gets it too."""
    choose_precision(function)
    if target.has_fma:
        contract(function)


def _cleanup(function: Function, facts: LaunchFacts | None = None) -> None:
    simplify(function, facts)
    remove_dead_code(function)


def _optimise(function: Function, target: Target, facts: LaunchFacts) -> None:
    branches_cheaply = target.is_gpu and not (target.loops_over_threads or facts.is_hand_scheduled)
    changed = [unroll_for_registers(function)]
    if not facts.is_hand_scheduled:
        changed += [unroll_short_loops(function), rewrite_inductions(function)]
    if "load_run" in target.intrinsics and facts.are_usable:
        changed.append(widen_loops(function, facts))
    if any(changed):
        _cleanup(function, facts)
    share_local_memory(function)
    hoist_checks(function)
    _cleanup(function)
    if unroll_for_speed(function, target.is_gpu and not target.loops_over_threads, facts.is_hand_scheduled):
        _cleanup(function)
    if "load_run" in target.intrinsics and facts.are_usable:
        mark_read_only(function, facts)
        order_overwrites(function)
        widen_accesses(function, facts)
        rematerialise(function)
    if "permute" in target.intrinsics:
        pack(function, target)
    if target.is_gpu:
        if branches_cheaply:
            if end_threads_at_checks(function) and simplify(function):
                _cleanup(function)
            group_checks(function)
            remove_dead_code(function)
        saturate_early(function)
        if target.kind == "cuda":
            group_adds(function, facts)
        narrow_integers(function, facts)
        if branches_cheaply:
            remove_dead_code(function)
            convert_short_branches(function)
        remove_dead_code(function)
    elif facts.are_usable:
        if fix_short_strides(function, facts):
            _cleanup(function)
        choose_lanes(function)
        if follow_own_rows(function, facts):
            _cleanup(function)
        mark_buffered_adds(function, facts)
        mark_near_gathers(function, facts)


def run_passes(
    function: Function, sites: list[Site], guards: dict[Expression, Any], options: Options, target: Target, launch: Any
) -> LaunchPlan:
    """Make `function` ready for a target, and say how to launch it. `launch` has this one's numbers, grid and block."""
    refuse_stale_allocations(function)
    if target.kind == "cuda":
        fence_before_arrivals(function)
    shared, shared_bytes = plan_shared_memory(function)
    workspace = plan_workspace(function)
    tensor_maps = plan_tensor_maps(function)
    merge_barriers(function)
    facts = LaunchFacts(function, target, guards, launch)
    if target.is_gpu:
        assume_limits(function, launch)
        assume_one_axis(function, facts)
        assume_small_factors(function, facts)
    if simplify(function, facts):
        simplify(function, facts)
    remove_dead_code(function)
    while target.is_gpu and mark_whole_warps(function, target, guards, launch[2], facts.are_usable):
        _cleanup(function)  # Slow paths go, which may show more.
    # For the quick tier, and before the counters are narrowed.
    gpu_loops = loop_nests(function) if target.kind == "cuda" and facts.are_usable else None
    if not target.interpreted:
        _optimise(function, target, facts)
    verify(function)

    ops = list(function.body.walk())
    pieces = [piece for op in ops if can_fail(op) for piece in sites[op.attrs["site"] - 1].message]
    reported = sorted(
        {index for piece in pieces if isinstance(piece, Expression) for index in piece.leaves("parameter")}
    )
    function.reported = [function.body.params[index] for index in reported]
    return LaunchPlan(
        name=function.name,
        parameters=tuple(None if isinstance(value.type, PointerType) else value.type for value in function.body.params),
        written=written_parameters(function),
        exposed=exposed_parameters(function),
        read=read_parameters(function),
        guards=tuple(guards.items()),
        limits=function.limits,
        shared=shared,
        shared_bytes=shared_bytes,
        workspace=workspace,
        needs_residency=any(op.name == "resident" for op in ops),
        starts_early=any(op.name == "grid_dependency_sync" for op in ops),
        spins=any(spinning_loops(function).values()),
        sites=tuple(sites),
        reported=tuple(reported),
        prints=any(op.name == "print" for op in ops),
        loops=gpu_loops if target.is_gpu else loop_nests(function),
        max_threads=options.max_threads,
        cluster=options.cluster or 1,
        tensor_maps=tensor_maps,
        features=needed_features(function) if target.may_lack_features else (),
    )
