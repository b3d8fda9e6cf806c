"""Whether a device's sub-groups can be warps. OpenCL leaves open which threads they hold, so each way is tried."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from gridwork.runtime.device import Triple
from gridwork.runtime.opencl.devices import Processor

_THREADS = 64
_TRIAL = """
{attribute} __attribute__((reqd_work_group_size({threads}, 1, 1)))
kernel void trial(global uint *found) {{
    uint rank = get_local_id(0), lane = get_sub_group_local_id() ^ 31;
    found[rank] = {shuffle};
}}"""


class Way(NamedTuple):
    name: str
    extensions: set[str]
    shuffle: str  # The rank of that `lane`.
    attribute: str = ""
    always_fits: bool = False  # If not, the driver chooses a size for each kernel.

    @property
    def options(self) -> list[str]:
        return [f"-DGW_{self.name}_SUB_GROUPS"]


_WAYS = (
    Way(
        "INTEL",
        {"cl_intel_subgroups", "cl_intel_required_subgroup_size"},
        "intel_sub_group_shuffle(rank, lane)",
        "__attribute__((intel_reqd_sub_group_size(32)))",
        always_fits=True,
    ),
    Way("KHR", {"cl_khr_subgroup_shuffle"}, "sub_group_shuffle(rank, lane)"),
    # ROCm has no shuffle in OpenCL, but its compiler offers the instruction.
    Way(
        "AMD",
        {"cl_amd_media_ops"},
        "__builtin_amdgcn_ds_bpermute(4 * lane, rank)",
        always_fits=True,
    ),
    Way("PLAIN", {"cl_khr_subgroups"}, "sub_group_broadcast(rank, 0) + lane"),
)


@functools.cache
def way_for(processor: Processor) -> Way | None:
    return next((way for way in _WAYS if way.extensions <= processor.extensions and _passes(processor, way)), None)


def _passes(processor: Processor, way: Way) -> bool:
    cl, found = processor.cl, np.zeros(_THREADS, np.uint32)
    source = _TRIAL.format(attribute=way.attribute, shuffle=way.shuffle, threads=_THREADS)
    try:
        kernel = cl.Kernel(processor.build(source, way.options), "trial")
        if not holds_warps(processor, way, kernel, (_THREADS, 1, 1)):
            return False
        queue, buffer = cl.CommandQueue(processor.context), cl.Buffer(processor.context, 0, found.nbytes)
        kernel(queue, found.shape, found.shape, buffer)
        cl.enqueue_copy(queue, found, buffer)
    except cl.Error:
        return False
    return bool((found == np.arange(_THREADS) ^ 31).all())


def holds_warps(processor: Processor, way: Way, kernel: Any, block: Triple) -> bool:
    """Whether each of this kernel's sub-groups is one warp or two."""
    if way.always_fits:
        return True
    question = processor.cl.kernel_sub_group_info.MAX_SUB_GROUP_SIZE_FOR_NDRANGE
    return kernel.get_sub_group_info(processor.handle, question, block) in (32, 64)
