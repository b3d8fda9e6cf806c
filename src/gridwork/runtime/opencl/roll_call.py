"""How many blocks a device runs at once, which OpenCL neither says nor promises.

A kernel that waits at grid scope starts with a roll call: each block signs in and waits for the others. If no more come
for a while, one closes the roll, and all leave with nothing done. So a barrier never waits for a block that has not
started. A trial launch stops after the roll call, and its count is the size of `gw.AUTO`. This is occupancy discovery,
after Sorensen and others, "Portable inter-workgroup barrier synchronisation for GPUs", OOPSLA 2016.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from gridwork.core import opencl_image
from gridwork.runtime.device import live_queues
from gridwork.runtime.opencl.devices import Processor

# In looks at the roll with no news, on a CPU and on a GPU. A launch waits for tens of seconds, since other work may be
# in its way. A trial waits for as long as a thread or a block can take to start.
_PATIENCE, _PATIENCE_OF_A_TRIAL = (1 << 31, 1 << 25), (1 << 26, 1 << 13)
_MOST_BLOCKS = 65535  # The barrier counts in 16 bits.


def blank_roll(processor: Processor, is_trial: bool = False) -> np.ndarray:
    roll = np.zeros(opencl_image.ROLL_WORDS, np.uint32)
    roll[opencl_image.ROLL_PATIENCE] = (_PATIENCE_OF_A_TRIAL if is_trial else _PATIENCE)[processor.is_gpu]
    roll[opencl_image.ROLL_IS_TRIAL] = is_trial
    return roll


def in_turn(processor: Processor, commands: Any, launch: Callable[[], Any]) -> Any:
    """Launch after the device's last such launch. Two at once could each hold half of it, and wait for the rest."""
    with processor.residence_lock:
        if processor.last_resident is not None:
            processor.cl.enqueue_barrier(commands, wait_for=[processor.last_resident])
        processor.last_resident = event = launch()
        commands.flush()
    return event


def count_resident(processor: Processor, most: int, launch: Callable[[Any, int, Any], Any]) -> int:
    """A number of blocks, up to `most`, that have all been seen to run at once. `launch(queue, blocks, roll)` tries."""
    cl, blocks = processor.cl, min(most, _MOST_BLOCKS)
    commands = cl.CommandQueue(processor.context)
    for queue in list(live_queues):  # Their kernels would take up room.
        if queue.device is processor.device:
            queue.finish()
    while True:
        roll = blank_roll(processor, is_trial=True)
        buffer = cl.Buffer(processor.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=roll)
        event = in_turn(processor, commands, functools.partial(launch, commands, blocks, buffer))
        # A CPU's driver would put a thread that waits in it to work, which a later launch cannot count on.
        while event.command_execution_status > 0:
            time.sleep(0.001)
        cl.enqueue_copy(commands, roll, buffer)
        if not (present := int(roll[opencl_image.ROLL_PRESENT])):
            return blocks
        blocks = present  # A driver may share a smaller grid out in another way.
