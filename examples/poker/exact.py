"""Exact answers about a policy, from walking the whole game tree on the host. Training never uses them.

A policy here is an array with a row of three probabilities for each information state in `STATES`. Both players use it.
"""

from typing import NamedTuple

import numpy as np
from leduc import ACTIONS, DEALS, deal


class Node(NamedTuple):
    """One sequence of bets, under every deal at once."""

    player: int
    states: np.ndarray | None  # For each deal, the policy's row.
    children: dict[int, "Node"]
    payoffs: np.ndarray | None  # For each deal, if the hand is over.


def _information_state(hand):
    return hand.cards[hand.player], hand.board if hand.round > 0 else None, hand.bets


def _grow(hands, seen):
    """The tree below these hands. `seen` gains a row number and an example for each new information state."""
    first = hands[0]
    if first.is_over:
        return Node(first.player, None, {}, np.array([hand.payoff for hand in hands], float))
    states = np.array([seen.setdefault(_information_state(hand), (len(seen), hand))[0] for hand in hands])
    children = {a: _grow([hand.after(a) for hand in hands], seen) for a in ACTIONS if first.legal[a]}
    return Node(first.player, states, children, None)


_seen: dict = {}
ROOT = _grow([deal(number) for number in range(DEALS)], _seen)
STATES = [hand for _, hand in _seen.values()]  # One hand from each information state.
OBSERVATIONS = np.array([hand.observation for hand in STATES])
LEGAL = np.array([hand.legal for hand in STATES])
UNIFORM = LEGAL / LEGAL.sum(axis=1, keepdims=True)


def _expected(policy, node, at_end, per_decision):
    if not node.children:
        return at_end(node.payoffs)
    return per_decision + sum(
        policy[node.states, action] * _expected(policy, child, at_end, per_decision)
        for action, child in node.children.items()
    )


def value(policy):
    """What the first player wins in a hand, on average."""
    return _expected(policy, ROOT, lambda payoffs: payoffs, 0).mean()


def decisions_per_hand(policy):
    return _expected(policy, ROOT, np.zeros_like, 1).mean()


def _best_response(policy, player, node, reach):
    """For each deal, what `player` wins by best play, times `reach`: the chance that cards and opponent lead here."""
    if not node.children:
        return reach * (node.payoffs if player == 0 else -node.payoffs)
    if node.player != player:
        return sum(
            _best_response(policy, player, child, reach * policy[node.states, action])
            for action, child in node.children.items()
        )
    options = np.array([_best_response(policy, player, child, reach) for child in node.children.values()])
    # The player must make one choice for all the deals that look alike.
    best = np.argmax([np.bincount(node.states, option) for option in options], axis=0)
    return options[best[node.states], range(DEALS)]


def nash_conv(policy):
    """What best responses win from the policy in the two seats together. It is twice the exploitability."""
    return sum(_best_response(policy, player, ROOT, np.full(DEALS, 1 / DEALS)).sum() for player in (0, 1))
