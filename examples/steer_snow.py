"""Learns to throw three snowballs so that they make a snowman: python steer_snow.py [--rounds 12] [--out snowman.png]

They must hit hard enough to pack. `gw.grad` goes back through 500 steps of `snow.py`, whose kernels know nothing of
gradients, to the velocity that each ball starts with. It needs Pillow.
"""

import argparse

import numpy as np
from snow import CELLS, DT, ball, fresh_snow, picture, step

import gridwork as gw

STRETCHES, STEPS = 20, 25  # The gradient keeps the state that each stretch starts from, and one stretch's steps.
STARTS = np.array([[0.22, 0.3], [0.8, 0.3], [0.42, 0.56]])
TARGETS = np.array([[0.5, 0.11], [0.5, 0.235], [0.5, 0.325]])
BALLS = [ball(start, radius, (0, 0))[0] for start, radius in zip(STARTS, (0.085, 0.06, 0.042), strict=True)]
OWNERS = np.repeat(range(len(BALLS)), [len(x) for x in BALLS])  # Each particle's ball.
MEANS = np.array([(OWNERS == k) / len(x) for k, x in enumerate(BALLS)], np.float32)


@gw.checkpoint
def advance(snow):
    for _ in range(STEPS):
        step(snow)


def throw(velocities):
    snow = fresh_snow(velocities.ctx, np.concatenate(BALLS), velocities[OWNERS])
    for _ in range(STRETCHES):
        advance(snow)
    return snow


def miss(velocities):
    """The sum of the squared distances from the balls' centres to their targets."""
    return ((MEANS @ throw(velocities).x - TARGETS) ** 2).sum()


def steer(ctx, rounds):
    """Gradient descent from rest, at the rate that would be exact for balls that touched nothing."""
    velocities, rate = ctx.zeros(STARTS.shape), 0.5 / (STRETCHES * STEPS * DT) ** 2
    for number in range(rounds):
        error, gradient = gw.value_and_grad(miss)(velocities)
        print(f"Round {number + 1}: they miss by {CELLS * (error.item() / len(BALLS)) ** 0.5:.2f} cells", flush=True)
        velocities -= rate * gradient
    return velocities


def main(rounds, out):
    from PIL import ImageDraw

    velocities, side = steer(gw.DeviceContext(), rounds), 512
    image = picture(throw(velocities), side)
    pen = ImageDraw.Draw(image)

    def pixel(place):
        return side * place[0], side * (1 - place[1])

    for x, start, velocity, target in zip(BALLS, STARTS, velocities.numpy(), TARGETS, strict=True):
        pen.circle(pixel(start), side * np.ptp(x[:, 0]) / 2, outline="skyblue")
        pen.line([pixel(start), pixel(start + 0.02 * velocity)], "skyblue", 2)
        pen.circle(pixel(target), 4, "orangered")
    image.crop((0, side // 3, side, side)).save(out)
    print(f"Velocities {velocities.numpy().astype(float).round(2).tolist()}, saved as {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--out", default="snowman.png")
    main(**vars(parser.parse_args()))
