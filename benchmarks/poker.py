"""Hands of Leduc hold'em a second, with two hidden layers of 128, beside PyTorch under a CUDA graph. Needs a GPU."""

import functools
import sys
from pathlib import Path

import numpy as np
import torch
from timing import cuda_graph, milliseconds

import gridwork as gw

sys.path.insert(0, str(Path(__file__).parent.parent / "examples" / "poker"))
import exact
import leduc
from network import initial_weights, layers, policy_in_numpy
from selfplay import Design, play

WIDTH, TURNS, TURNS_IN_A_GRAPH = 128, 2000, 20


class TorchGames:
    """The whole game is tabulated, so that a turn is the network, a draw and a few look-ups."""

    def __init__(self, weights, games):
        hands = [leduc.deal(number) for number in range(leduc.DEALS)]
        following, payoffs = [], []  # For each hand and action. -1 ends the hand.
        for hand in hands:  # It grows as it goes.
            for after in (hand.after(a) if hand.legal[a] else hand._replace(folded=True) for a in leduc.ACTIONS):
                following.append(-1 if after.is_over else len(hands))
                payoffs.append(after.payoff if after.is_over else 0)
                hands += [] if after.is_over else [after]

        def table(rows, dtype):
            return torch.tensor(np.array(rows), device="cuda").to(dtype)

        self.inputs = table([hand.observation >> np.arange(leduc.OBSERVATION_BITS) & 1 for hand in hands], torch.half)
        self.forbidden = table(np.where([hand.legal for hand in hands], 0, -np.inf), torch.float)
        self.following, self.payoffs = table(following, torch.long), table(payoffs, torch.long)
        self.layers = [table(layer, torch.half) for layer in layers(weights, WIDTH)]
        self.no_bias = torch.zeros(WIDTH, device="cuda", dtype=torch.half)
        self.state = torch.randint(leduc.DEALS, (games,), device="cuda")
        self.scores = torch.zeros((2, games), dtype=torch.long, device="cuda")

    def turn(self):
        x = self.inputs[self.state]
        for layer in self.layers[:2]:
            x = torch._addmm_activation(self.no_bias, x, layer)  # The ReLU is fused.
        logits = self.forbidden[self.state].add_((x @ self.layers[2])[:, :3])
        action = logits.sub_(torch.empty_like(logits).exponential_().log_()).argmax(dim=1)
        move = action.add_(self.state, alpha=3)
        after = self.following[move]
        is_over = after < 0
        self.scores[0] += is_over
        self.scores[1] += self.payoffs[move]
        torch.where(is_over, torch.randint_like(after, leduc.DEALS), after, out=self.state)


def check(name, hands, winnings, turns, policy):
    """Against the game tree's exact answers."""
    assert abs(turns / hands / exact.decisions_per_hand(policy) - 1) < 0.02, f"{name} plays hands of the wrong length"
    assert abs(winnings / hands - exact.value(policy)) < 0.02 + 25 / hands**0.5, f"{name} wins the wrong amount"


def main():
    weights = initial_weights(WIDTH, seed=0)
    layers(weights, WIDTH)[2][...] *= 50  # So that the policy is not uniform.
    policy, on_gpu = policy_in_numpy(weights, WIDTH, exact.OBSERVATIONS, exact.LEGAL), torch.tensor(weights).cuda()
    device = gw.DeviceContext().device
    print(f"{device.name}: millions of hands a second")

    def report(name, games, work, turns):
        rate = games * turns / exact.decisions_per_hand(policy) / milliseconds({name: work}, 5)[name] / 1000
        print(f"  {name:30} {games:9,} games {rate:8.1f}")

    for games in (4096, 1 << 16, 1 << 18, 1 << 20):
        peer = TorchGames(weights, games)
        replay = cuda_graph(peer.turn, TURNS_IN_A_GRAPH)
        peer.scores.zero_()
        for _ in range(10):
            replay()
        check("PyTorch", *peer.scores.sum(dim=1).tolist(), games * TURNS_IN_A_GRAPH * 10, policy)
        report("PyTorch", games, replay, TURNS_IN_A_GRAPH)

    units = device.compute_units
    in_blocks = [(32, 128, 256), (64, 64, 256), (128, 3 * units, 128), (128, 12 * units, 128), (384, units, 384)]
    for scope, each, grid, threads in [*((gw.block, *sizes) for sizes in in_blocks), (gw.grid, 4096, gw.AUTO, 256)]:
        games = each * (grid if scope is gw.block else 1)
        scores = torch.zeros((games, 2), dtype=torch.long, device="cuda")
        work = functools.partial(play[grid, threads], Design(scope, each, WIDTH), on_gpu, 0, TURNS, scores)
        work()
        check("gridwork", *scores.sum(dim=0).tolist(), games * TURNS, policy)
        report(f"gridwork, {each} a {'block' if scope is gw.block else 'grid'}", games, work, TURNS)


if __name__ == "__main__":
    main()
