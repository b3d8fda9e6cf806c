"""The poker example: its rules against OpenSpiel's figures for Leduc hold'em, and its kernels against NumPy."""

import sys
from pathlib import Path

import numpy as np
import pytest

import gridwork as gw

sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "poker"))
import exact
import train
from leduc import RAISE
from network import OUTPUTS, Network, initial_weights, layers, policy_in_numpy, weight_count
from selfplay import Design, play

pytestmark = pytest.mark.no_ptxas


def test_the_rules():
    assert len(exact.STATES) == 936
    assert exact.decisions_per_hand(exact.UNIFORM) == pytest.approx(4.0625)
    assert exact.value(exact.UNIFORM) == pytest.approx(-0.078125)
    assert exact.nash_conv(exact.UNIFORM) == pytest.approx(4.747222, abs=1e-6)


@pytest.mark.no_check("too many hands")
@pytest.mark.parametrize(("design", "rows"), [(Design(gw.block, 64, 32), 256), (Design(gw.grid, 200, 32), 200)])
def test_play_follows_the_networks_policy(ctx, design, rows):
    weights, turns, scores = initial_weights(32, seed=1), 1000, np.zeros((rows, 2), np.int64)
    layers(weights, 32)[2][:, RAISE] += 0.1
    play[4, 128](design, weights, 0, turns, scores)
    policy, (hands, winnings) = policy_in_numpy(weights, 32, exact.OBSERVATIONS, exact.LEGAL), scores.sum(axis=0)
    assert abs(exact.decisions_per_hand(policy) - 4.0625) > 0.1
    assert rows * turns / hands == pytest.approx(exact.decisions_per_hand(policy), rel=0.01)
    assert winnings / hands == pytest.approx(exact.value(policy), abs=0.1)


def test_the_backward_pass(ctx):
    @gw.kernel
    def differentiate(weights, observations, slopes, gradient):
        net = Network(gw.block, 32, 32)
        net.load(weights)
        gw.block.copy(net.observations, observations)
        net.forward()
        gw.block.copy(net.outputs, slopes)
        net.backward(gradient)

    random, gradient = np.random.default_rng(0), np.zeros(weight_count(32), np.float32)
    weights, slopes = (random.integers(-1, 2, n).astype(np.float32) for n in (len(gradient), (32, OUTPUTS)))
    observations = random.integers(-(2**31), 2**31, 32, np.int32)
    x = observations[:, None] >> np.arange(32) & 1
    differentiate[1, 64, gw.DeviceContext("check:sm_89") if ctx.device.kind == "check" else ctx](
        weights, observations, slopes, gradient
    )
    w1, w2, w3 = layers(weights, 32)
    first = np.maximum(x @ w1, 0)
    second = np.maximum(first @ w2, 0)
    into_second = slopes @ w3.T * (second > 0)
    expected = x.T @ (into_second @ w2.T * (first > 0)), first.T @ into_second, second.T @ slopes
    np.testing.assert_array_equal(gradient, np.concatenate([layer.ravel() for layer in expected]))


@pytest.mark.no_check("too many hands")
def test_training_makes_the_policy_hard_to_exploit(ctx, tmp_path):
    history = list(train.learn(ctx, Design(gw.block, 128, 32), 2, 128, seconds=600, most_steps=400))
    assert history[0][2] > 4.5 and history[-1][2] < 1.5
    train.plot(history, tmp_path / "plot.svg")
    assert (tmp_path / "plot.svg").read_text().count("<polyline") == 1
