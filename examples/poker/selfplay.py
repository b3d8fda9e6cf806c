"""The kernels. Each of a scope's first threads keeps one game in its registers, and all of them run the network.

With `gw.block` as the scope, each block runs the network on its own games. With `gw.grid`, the first few blocks play,
and every block meets them at device-wide barriers to take a share of one batch. The code is the same.
"""

from typing import NamedTuple

from leduc import ACTIONS, CALL, DEALS, FOLD, LONGEST_HAND, RAISE, deal
from network import OUTPUTS, Adam, Network, Vector, weight_count

import gridwork as gw

VALUE = 3  # The output after the actions' logits.
VALUE_WEIGHT = 0.05  # Of its squared error in the loss.


class Design(NamedTuple):
    scope: gw.Static  # The threads that share a network: gw.block or gw.grid.
    games: gw.Static[int]  # For each such scope.
    width: gw.Static[int] = 128  # Of the hidden layers.

    @property
    def has_game(self):
        return self.scope.rank < self.games

    @property
    def game(self):
        return self.scope.index * self.games + self.scope.rank


def think(net, hand, is_playing):
    """Run the network on every thread's hand at once."""
    if is_playing:
        net.observations[net.scope.rank] = hand.observation
    net.forward()


def policy(net, hand):
    """The chance of each action, after `think`."""
    logits = [net.outputs[net.scope.rank, a] if hand.legal[a] else -1e9 for a in ACTIONS]
    odds = [gw.fast.exp(logit - max(logits)) for logit in logits]
    return gw.array(odds) / sum(odds)


def draw(chances, rng):
    """Folds and raises take the two ends of the range, so rounding can never pick one that is illegal."""
    u = rng.uniform()
    return FOLD if u < chances[FOLD] else RAISE if u >= 1 - chances[RAISE] else CALL


@gw.kernel
def play(design: Design, weights: Vector, seed, turns, scores: gw.Tensor[gw.i64, gw.DYNAMIC, 2]):
    """Make `turns` decisions in each game. A game's score is its finished hands, and the first player's winnings."""
    net = Network(design.scope, design.games, design.width)
    net.load(weights)
    hand = deal(gw.random.Philox(seed, design.game).integers(DEALS))
    hands = winnings = 0
    for turn in range(1, turns + 1):
        think(net, hand, design.has_game)
        if design.has_game:
            rng = gw.random.Philox(seed, design.game, offset=turn)
            hand = hand.after(draw(policy(net, hand), rng))
            if hand.is_over:
                hands, winnings = hands + 1, winnings + hand.payoff
                hand = deal(rng.integers(DEALS))
    if design.has_game:
        scores[design.game] = hands, winnings


def play_out(design, net, hand, rng):
    for _ in range(LONGEST_HAND):
        is_playing = design.has_game and not hand.is_over
        think(net, hand, is_playing)
        if is_playing:
            hand = hand.after(draw(policy(net, hand), rng))
    return hand


def learn(design, net, hand, end, magnet, gradient):
    """Replay a hand to its known end, and add the gradient of each decision's loss to `gradient`.

    The loss is that of an actor and critic, plus `magnet` times the policy's cross-entropy from uniform play.
    Without that pull, self-play goes round in circles.
    """
    for _ in range(LONGEST_HAND):
        is_playing = design.has_game and not hand.is_over
        think(net, hand, is_playing)
        slopes = gw.array([gw.f32(0)] * OUTPUTS)
        if is_playing:
            chances, action = policy(net, hand), hand.action_towards(end)
            reward = end.payoff if hand.player == 0 else -end.payoff
            advantage = reward - net.outputs[net.scope.rank, VALUE]
            for a in ACTIONS:
                uniform = gw.f32(hand.legal[a]) / sum(hand.legal)
                slopes[a] = advantage * (chances[a] - (a == action)) + magnet * (chances[a] - uniform)
            slopes[VALUE] = -VALUE_WEIGHT * advantage
            hand = hand.after(action)
        if design.has_game:
            net.outputs[net.scope.rank] = slopes
        net.backward(gradient)


def schedule(step):
    """The learning rate, which warms up and then decays, and the magnet, which weakens."""
    decay = 500 / (500 + step)
    return 0.004 * decay * min(step / 100, 1), 0.06 + 0.24 * decay


@gw.kernel
def train(design: Design, adam: Adam, seed, first_step, steps):
    """In each step every game plays one hand, and the optimiser learns from them all."""
    net = Network(design.scope, design.games, design.width)
    gradients = gw.workspace(gw.f32, (gw.block.count, weight_count(design.width)))
    for step in range(first_step, first_step + steps):
        rate, magnet = schedule(gw.f32(step))
        rng = gw.random.Philox(seed, design.game, offset=step * LONGEST_HAND)
        net.load(adam.weights)
        start = deal(rng.integers(DEALS))
        end = play_out(design, net, start, rng)
        learn(design, net, start, end, magnet, gradients[gw.block.index])
        adam.step(gradients, rate, gw.f32(step))
