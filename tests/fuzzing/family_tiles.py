"""Tiles: loads, views, products, reductions and scans, through loops, branches and pipelines."""

import traceback
import types

import numpy as np
import numpy_tiles
from comparing import Verdict, context_for, load
from tile_programs import Writer

_STAND_IN = types.SimpleNamespace(scan=numpy_tiles.scan, shared=lambda dtype, shape: np.zeros(shape, dtype))


def write_program(choices):
    return Writer(choices).source()


def _array(random, dtype, shape, arrangement):
    """Small whole numbers, which every type holds and sums exactly."""
    *others, last = shape[::-1] if arrangement == "turned" else shape
    room = {"padded": -(-last // 16) * 16, "shifted": last + 1, "stepped": 2 * last}.get(arrangement, last)
    whole = random.integers(0 if np.dtype(dtype).kind == "u" else -2, 3, (*others, room)).astype(dtype)
    key = {"shifted": slice(1, None), "stepped": slice(None, None, -2)}.get(arrangement, slice(last))
    return whole.T if arrangement == "turned" else whole[..., key]


def _arguments(module, seed):
    random = np.random.default_rng(seed)
    arrays = {name: _array(random, *description) for name, description in module.ARRAYS.items()}
    return {"p": random.integers(0, 6, 8), "order": random.permutation(8), "n": int(random.integers(6)), **arrays}


def _expected(source, seed):
    module = load(source)
    module.gw, arguments = _STAND_IN, _arguments(module, seed)
    for number in range(module.SCOPES):
        module.work(numpy_tiles.Scope(), number, **arguments)
    return arguments


def _run(module, device, seed, expected):
    arguments = _arguments(module, seed)
    try:
        module.kernel[(*module.LAUNCH, context_for(device))](**arguments)
    except Exception as error:
        return Verdict(f"{type(error).__name__} on {device}", f"Launch {seed}: {traceback.format_exc()}")
    for name in module.ARRAYS:
        found, wanted = arguments[name].base, expected[name].base  # So that a write beside a view shows.
        if (wrong := np.argwhere(found != wanted)).size:
            place = tuple(wrong[0].tolist())
            details = f"{name}{place} is {found[place]}, not {wanted[place]}; {len(wrong)} differ"
            return Verdict(f"differs on {device}", f"Launch {seed}: {details}")
    return Verdict("agreed")


def compare(source, devices):
    try:
        module, cases = load(source), [_expected(source, seed) for seed in range(2)]
    except Exception:
        return Verdict("invalid program", traceback.format_exc())
    verdicts = (_run(module, device, *case) for device in devices for case in enumerate(cases))
    return next((verdict for verdict in verdicts if verdict.is_failure), Verdict("agreed"))
