"""Learns Leduc hold'em by self-play. The game, both passes of the network and the optimiser are in one kernel.

    python examples/poker/train.py [--design block|grid] [--seconds 20]

Between launches, the host walks the game tree to see how exploitable the policy is. That is only for show.
"""

import argparse
import math
import time
from pathlib import Path

import exact
from network import Adam, initial_weights, policy_in_numpy
from selfplay import Design, train

import gridwork as gw

SECONDS_BETWEEN_REPORTS = 1
LARGEST_LAUNCH = 20_000  # Steps.


def choose(device, name):
    """The design, the grid and the block."""
    if device.kind == "opencl":  # With no tensor cores and maybe only 32 KiB, the network is narrow.
        return Design(gw.block, 64, 32) if name == "block" else Design(gw.grid, 512, 32), gw.AUTO, 128
    if device.kind != "cuda":  # A CPU learns sooner with fewer games and a narrower network.
        games, blocks = 256, device.compute_units
        return Design(gw.block, games, 64) if name == "block" else Design(gw.grid, games * blocks, 64), blocks, games
    if name == "grid":
        return Design(gw.grid, 4096), gw.AUTO, 256
    return Design(gw.block, 128 if device.max_shared_bytes > 140 * 1024 else 64), gw.AUTO, 256


def nash_conv(adam, width):
    return exact.nash_conv(policy_in_numpy(adam.average.numpy(), width, exact.OBSERVATIONS, exact.LEGAL))


def learn(ctx, design, grid, block, seconds, most_steps=math.inf, seed=0):
    """Yields (seconds of training, steps, NashConv) as it goes."""
    weights = initial_weights(design.width, seed)
    adam = Adam(ctx.tensor(weights), ctx.zeros(len(weights)), ctx.zeros(len(weights)), ctx.tensor(weights))
    train[grid, block](design, adam, seed, 1, 0)  # This compiles it.
    spent, done, steps = 0.0, 0, 10
    yield spent, done, nash_conv(adam, design.width)
    while spent < seconds and done < most_steps:
        steps, start = min(steps, most_steps - done), time.perf_counter()
        train[grid, block](design, adam, seed, done + 1, steps)
        ctx.synchronize()
        taken = time.perf_counter() - start
        spent, done = spent + taken, done + steps
        yield spent, done, nash_conv(adam, design.width)
        steps = gw.clamp(int(steps * SECONDS_BETWEEN_REPORTS / taken), 1, min(2 * steps, LARGEST_LAUNCH))


def plot(history, path):
    """Exploitability, which is half of NashConv, on a logarithmic scale from 0.01 to 10."""

    def height(value):
        return 260 - 80 * math.log10(max(value, 0.01) / 0.01)

    last = max(history[-1][0], 1e-9)
    points = " ".join(f"{60 + 520 * seconds / last:.1f},{height(conv / 2):.1f}" for seconds, _, conv in history)
    parts = [
        f'<path d="M60 {height(value)}h520" stroke="#ccc"/><text x="20" y="{height(value) + 4}">{value}</text>'
        for value in (0.01, 0.1, 1, 10)
    ]
    parts += [f'<text x="{54 + 130 * k}" y="280">{last * k / 4:.3g}</text>' for k in range(5)]
    parts.append('<text x="170" y="304">Exploitability in chips a hand, by seconds of training</text>')
    parts.append(f'<polyline points="{points}" fill="none" stroke="#1660c0" stroke-width="2"/>')
    opening = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 620 320" font-family="sans-serif" font-size="12">'
    path.write_text(f'{opening}<rect width="620" height="320" fill="#fff"/>{"".join(parts)}</svg>\n', encoding="utf-8")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--design", choices=["block", "grid"], default="block", help="who shares one network")
    parser.add_argument("--seconds", type=float, default=20, help="how long to train for")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("exploitability.svg"))
    options = parser.parse_args(arguments)

    ctx, history = gw.DeviceContext(), []
    print(f"Training on {ctx.device.name}, with one network for each {options.design}")
    design, grid, block = choose(ctx.device, options.design)
    for seconds, steps, conv in learn(ctx, design, grid, block, options.seconds, seed=options.seed):
        history.append((seconds, steps, conv))
        print(f"{seconds:6.2f} s {steps:8,} steps  NashConv {conv:.3f} {'#' * min(round(10 * conv), 60)}", flush=True)
    plot(history, options.plot)
    print(f"The plot is in {options.plot}")


if __name__ == "__main__":
    main()
