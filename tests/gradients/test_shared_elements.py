"""Gradients where threads or indices meet at one element, and of stores that must or must not be undone."""

import numpy as np
import pytest
from differences import check_gradient

import gridwork as gw

pytestmark = pytest.mark.no_ptxas
X = np.array([0.3, -0.7, 1.1, 0.6])


def check(function, grid, block, x, *others, view=lambda x: x):
    """On the device that finds races."""
    kernel = gw.kernel(function)

    def run(x, *others):
        kernel[grid, block](view(x), *others, out := x.ctx.zeros(4, gw.f64))
        return out

    check_gradient(gw.DeviceContext("check"), run, x, *others, directions=1)


def test_an_argument_that_is_broadcast():
    def square(x, out):
        out[gw.global_idx.x] = x[gw.global_idx.x] ** 2

    check(square, 2, 2, X[:1], view=lambda x: gw.ops.broadcast_to(x, (4,)))


def test_a_divisor_that_differs_between_threads():
    def pick(x, widths, out):
        t = gw.thread_idx.x
        out[t] = x[gw.block_idx.x, t // widths[t], t % widths[t]] ** 2

    check(pick, 1, 4, X.reshape(1, 2, 2), np.array([1, 1, 2, 3]))


def test_blocks_that_store_the_same_elements_of_tiles():
    def halo(x, out):
        first = gw.block_idx.x
        gw.block.store(out, gw.block.load(x, (4,), at=first) ** 2, at=first, mask=gw.block.arange(4) < 3)

    check(halo, 2, 4, X)


def test_threads_that_store_the_same_value_to_be_undone():
    def scale(x, n, out):
        room, product = gw.shared(gw.f64, 1), x[gw.thread_idx.x]
        for turn in range(2):
            room[0] = x[turn]
            gw.barrier()
            for j in range(n):
                product *= room[j // 9]
            gw.barrier()
        out[gw.thread_idx.x] = product

    check(scale, 1, 4, X, 3)


def test_an_assignment_that_goes_through_a_temporary():
    def shift(x, n, out):
        out[:] = x
        for _ in range(2):
            out[:n] = out[:n][::-1] * out[1 : n + 1]

    check(shift, 1, 1, X, 3)


def test_a_store_that_can_never_happen():
    def contrary(x, spare, n, out):
        if n % 2:
            if n % 2:
                out[0] = x[0] * x[1]
                return
            spare[0] = x[0]

    check(lambda x, n, out: contrary(x[0], x[1], n, out), 1, 1, X, 3, view=lambda x: (x, x.ctx.zeros(1, gw.f64)))


def test_a_gradient_that_is_read_and_never_needed():
    def contrary(x, spare, n, out):
        gw.atomic.add(spare, 3, (1.0 if n % 2 else x[0]) if n % 2 else 2.0)
        out[0] = x[0] * x[1]

    check(lambda x, n, out: contrary(x[0], x[1], n, out), 1, 1, X, 3, view=lambda x: (x, x.ctx.zeros(4, gw.f64)))


def test_a_thread_that_stores_a_constant_and_returns():
    def scale(x, n, out):
        t = gw.thread_idx.x
        if t >= n:
            out[t] = 0
            return
        out[t] = x[t] * gw.block.sum(x[t])

    check(scale, 1, 4, X, 3)


def test_a_function_in_a_kernel_that_captures_the_kernels_own_values():
    def use(x, n, out):
        for i, j in gw.grid.range((2, 2)):
            outer = x[i]
            for _ in range(n):
                if outer > 1:
                    break
                outer += 0.1

            def product(a, j=j, outer=outer):
                room = gw.local(gw.f64, 2)
                room[0] = room[1] = a
                for k in range(n):
                    room[j] *= room[k % 2]
                    if k:
                        return room[j] + outer
                return a

            out[2 * i + j] = gw.grad(product)(x[j])

    check(use, 1, 2, X, 3)


@pytest.mark.parametrize("wait", [gw.barrier, gw.block.sync, lambda: gw.block.sum(1)])
def test_a_functions_last_barrier_still_protects_what_it_read(wait):
    @gw.kernel
    def use(x, n, out):
        room, t = gw.shared(gw.f64, 2), gw.thread_idx.x

        def energy(a):
            total = sum(room[j] * a for j in range(n))
            wait()
            return total

        for turn in range(2):
            room[t] = x[2 * turn + t]
            gw.barrier()
            out[t] += gw.grad(energy)(x[t])

    use[1, 2, gw.DeviceContext("check")](X, 2, out := np.zeros(2))
    np.testing.assert_allclose(out, X.sum())


def test_a_function_in_a_kernel_keeps_its_stores():
    @gw.kernel
    def use(x, n):
        def product(a):
            for j in range(n):
                a *= x[j] * a
            x[0] = 5
            return a

        x[3] = gw.grad(product)(x[2])

    use[1, 1, gw.DeviceContext("check")](x := np.array([2.0, 3.0, 1.0, 0.0]), 2)
    assert x.tolist() == [5, 3, 1, 48]


def test_cores_that_meet_at_a_page_lose_no_gradient_and_count_none_twice():
    @gw.kernel
    def spread(x, read, same):
        i = gw.global_idx.x
        read[i], same[i % len(x)] = x[i * 7 % len(x)], 2 * x[i % len(x)]

    def total(x):
        read, same = x.ctx.empty(64 * len(x)), x.ctx.empty(len(x))
        spread[len(read) // 256, 256](x, read, same)
        return read.sum() + same.sum()

    x = gw.DeviceContext("cpu").zeros(1 << 14)
    for _ in range(5):
        assert (gw.grad(total)(x).numpy() == 66).all()
