"""What tiles mean, in NumPy. A function of a scope runs here as it is, and its results are the reference."""

import itertools

import numpy as np

import gridwork as gw


class Tile(np.ndarray):
    def __array_function__(self, function, types, args, kwargs):
        if function is np.argsort:
            kwargs = {**kwargs, "kind": "stable"}
        return _tile(super().__array_function__(function, types, args, kwargs))

    def __array_wrap__(self, array, context=None, return_scalar=False):
        return _tile(array)

    def __matmul__(self, other):
        kinds = {self.dtype, other.dtype}
        is_float = any(dtype.kind not in "iu" for dtype in kinds)
        total = np.result_type(np.float32 if is_float else np.int32, *(x for x in kinds if x.itemsize >= 4))
        return _tile(np.asarray(self).astype(total) @ np.asarray(other).astype(total))

    def __iadd__(self, other):
        return self + other

    def map(self, function, *others):
        operands = np.broadcast_arrays(*map(np.asarray, (self, *others)))
        results = list(itertools.starmap(function, zip(*(x.flat for x in operands), strict=True)))
        return _tile(np.reshape(results, operands[0].shape))

    def scan(self, op, axis=-1):
        return scan([self], lambda a, b: [op(a[0], b[0])], axis)[0]

    def permute(self, *axes):
        return self.transpose(*axes)


def _tile(array):
    return array if not isinstance(array, np.ndarray) else array.view(Tile) if array.ndim else array[()]


def scan(tiles, op, axis=-1):
    lines = (np.moveaxis(x, axis, 0) for x in np.broadcast_arrays(*map(np.asarray, tiles)))
    totals = itertools.accumulate(zip(*lines, strict=True), op)
    return tuple(_tile(np.stack(parts, axis)) for parts in zip(*totals, strict=True))


def _window(view, shape, at, mask, rows):
    """Which of a tile's elements are in the view, and their indices there."""
    corner = (0,) * len(shape) if at is None else np.atleast_1d(at)
    indices = [index + start for index, start in zip(np.indices(shape), corner, strict=True)]
    inside = np.broadcast_to(True if mask is None else np.asarray(mask), shape)
    if rows is not None:
        inside = inside & (indices[0] >= 0) & (indices[0] < len(rows))
        indices[0] = np.append(np.asarray(rows, np.int64), 0)[np.where(inside, indices[0], -1)]
        if (inside & ((indices[0] < 0) | (indices[0] >= len(view)))).any():
            raise IndexError("An index in `rows` is out of bounds.")
    for index, extent in zip(indices, view.shape, strict=True):
        inside = inside & (index >= 0) & (index < extent)
    return inside, tuple(index[inside] for index in indices)


class Scope:
    """A scope of one thread."""

    rank, size, range = 0, 1, range

    def load(self, view, shape, fill=0, at=None, mask=None, rows=None):
        tile = np.full(shape, fill, view.dtype)
        inside, indices = _window(view, tile.shape, at, mask, rows)
        tile[inside] = view[indices]
        return _tile(tile)

    def store(self, view, tile, at=None, mask=None, rows=None):
        inside, indices = _window(view, tile.shape, at, mask, rows)
        view[indices] = np.asarray(tile)[inside].astype(view.dtype)

    def atomic_add(self, view, tile, at=None, mask=None, rows=None):
        inside, indices = _window(view, tile.shape, at, mask, rows)
        np.add.at(view, indices, np.asarray(tile)[inside].astype(view.dtype))

    def zeros(self, shape, dtype=np.float32):
        return _tile(np.zeros(shape, dtype))

    def full(self, shape, value, dtype=None):
        return _tile(np.full(shape, value, dtype))

    def arange(self, n):
        return _tile(np.arange(n))

    def dot(self, a, b, acc=None, precision=None):
        return a @ b if acc is None else acc + a @ b

    def pipeline(self, steps, fetch, stages=None):
        return ((i, fetch(i)) for i in steps)

    def sync(self):
        pass


def whole_numbers(shape, dtype=np.float32, most=3):
    """Small ones, so that sums are exact in any order."""
    random = np.random.default_rng(shape)
    return random.integers(0 if np.dtype(dtype).kind in "ub" else -most, most + 1, shape).astype(dtype)


def twin(array):
    """A copy with the same strides and alignment."""
    if not isinstance(array, np.ndarray):
        return array
    whole = array if array.base is None else array.base
    offset = array.ctypes.data - whole.ctypes.data
    return np.ndarray(array.shape, array.dtype, whole.copy("K").ravel("K").view(np.uint8), offset, array.strides)


@gw.kernel
def _in_scope(function, scope, *arguments):
    function(scope, *arguments)


def launch(function, *arguments, block=128, scope=gw.block):
    _in_scope[1, block](function, scope, *arguments)


def notes_for(target, function, *arguments, block=128):
    """What `gridwork show` would say of its tiles."""
    return "\n".join(
        _in_scope.compile(function, gw.block, *arguments, target=target, block=block)._inputs[0].tile_notes
    )


def assert_like_numpy(function, *arguments, block=128, scope=gw.block, tolerance=0):
    """`function(scope, *arguments)` leaves the same in the arrays on the current device as it does in NumPy."""
    expected = list(map(twin, arguments))
    with np.errstate(all="ignore"):
        function(Scope(), *expected)
    changes = (a.tobytes() != b.tobytes() for a, b in zip(arguments, expected, strict=True) if hasattr(a, "base"))
    assert any(changes), "The function writes nothing, so this would test nothing."
    launch(function, *arguments, block=block, scope=scope)
    for number, pair in enumerate(zip(arguments, expected, strict=True)):
        if isinstance(pair[0], np.ndarray):
            found, wanted = (array.astype(np.complex128) for array in pair)
            np.testing.assert_allclose(found, wanted, tolerance, tolerance, err_msg=f"In argument {number}.")
