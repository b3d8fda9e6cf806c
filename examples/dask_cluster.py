"""Runs a kernel over a chunked array on `dask.distributed`, with one device for each worker.

python dask_cluster.py                    # A local cluster: a worker for each GPU, or two on the CPU.
python dask_cluster.py tcp://HOST:8786    # A cluster that is running. Its workers need gridwork, but not this file.
"""

import argparse
import collections
import contextlib
import os

import dask.array
import numpy as np
from distributed import Client, LocalCluster, WorkerPlugin, get_worker

import gridwork as gw

STEPS = 8  # Of diffusion. Each reaches one row further, so a chunk needs this many of its neighbours' rows.


def mean_around(cells, row, col):
    """Outside the array, it is as at the edge."""
    above, below = max(row - 1, 0), min(row + 1, cells.shape[0] - 1)
    left, right = max(col - 1, 0), min(col + 1, cells.shape[1] - 1)
    return (cells[above, col] + cells[below, col] + cells[row, left] + cells[row, right] + cells[row, col]) / 5


@gw.kernel
def diffuse(out, cells):
    row, col = gw.global_idx.y, gw.global_idx.x
    if row < out.shape[0] and col < out.shape[1]:
        out[row, col] = mean_around(cells, row, col)


def on_chunk(chunk):
    """This runs on a worker. The chunk stays on that worker's device for all of the steps."""
    ctx = get_worker().gridwork_context
    cells, spare = ctx.tensor(chunk), ctx.empty(chunk.shape, chunk.dtype)
    for _ in range(STEPS):
        diffuse[(gw.ceildiv(chunk.shape[1], 32), gw.ceildiv(chunk.shape[0], 8)), (32, 8)](spare, cells)
        cells, spare = spare, cells
    return cells.numpy()


class TakeDevice(WorkerPlugin):
    """The workers of one machine take its GPUs in turn. With no GPU, each uses the CPU."""

    name = "gridwork-device"

    def __init__(self, addresses):
        by_host = collections.defaultdict(list)
        for address in sorted(addresses):
            by_host[address.rpartition(":")[0]].append(address)
        self.ranks = {address: rank for group in by_host.values() for rank, address in enumerate(group)}

    def setup(self, worker):
        gpus = [device for device in gw.devices() if device.kind == "cuda"]
        rank = self.ranks.get(worker.address, worker.port)  # One that joins later takes any GPU that it can see.
        worker.gridwork_context = gw.DeviceContext(gpus[rank % len(gpus)] if gpus else "cpu")


def local_cluster():
    """Dask starts workers with `spawn`, so each can open a GPU. Those on the CPU share its cores out."""
    workers = sum(device.kind == "cuda" for device in gw.devices()) or 2
    threads = {"GRIDWORK_CPU_THREADS": str(max((os.cpu_count() or 1) // workers, 1))}
    return LocalCluster(n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, env=threads)


def diffuse_in_numpy(cells):
    for _ in range(STEPS):
        padded = np.pad(cells, 1, mode="edge")
        cells = (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:] + cells) / 5
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scheduler", nargs="?", help="a scheduler's address")
    address = parser.parse_args().scheduler

    with contextlib.nullcontext(address) if address else local_cluster() as cluster, Client(cluster) as client:
        client.wait_for_workers(1, timeout=60)
        client.register_plugin(TakeDevice(client.nthreads()))
        devices = client.run(lambda dask_worker: dask_worker.gridwork_context.device.id)
        cells = dask.array.random.default_rng(0).random((2000, 1000), np.float32, chunks=(250, 1000))
        meta = np.empty((0, 0), cells.dtype)  # So that Dask does not try `on_chunk` here, outside any worker.
        smooth = cells.map_overlap(on_chunk, depth={0: STEPS}, boundary="none", meta=meta)
        before, after = dask.compute(cells, smooth)

    np.testing.assert_allclose(after, diffuse_in_numpy(before), rtol=1e-5)
    print(f"{cells.npartitions} chunks match NumPy's result, from workers on {', '.join(sorted(devices.values()))}")


if __name__ == "__main__":
    main()
