"""Colour that depends on the direction of view: real spherical harmonics, in the order and with the signs of 3DGS."""

import math

import gridwork as gw

CONSTANT = math.sqrt(1 / math.pi) / 2
_STEP = 2.0**-20


def basis(x, y, z):
    """Each degree's functions of a unit vector."""
    xx, yy, zz = x * x, y * y, z * z
    first = (-y, z, -x)
    second = (x * y, -y * z, 2 * zz - xx - yy, -x * z, xx - yy)
    ring = 4 * zz - xx - yy
    third = (y * (yy - 3 * xx), x * y * z, -y * ring, z * (3 * ring - 10 * zz), -x * ring, z * (xx - yy))
    return (
        (CONSTANT,),
        _scaled(first, (3, 3, 3)),
        _scaled(second, (15, 15, 5 / 4, 15, 15 / 4)),
        _scaled((*third, x * (3 * yy - xx)), (35 / 8, 105, 21 / 8, 7 / 4, 21 / 8, 105 / 4, 35 / 8)),
    )


def _scaled(terms, squares):
    return tuple([term * (CONSTANT * math.sqrt(square)) for term, square in zip(terms, squares, strict=True)])


def colour(coefficients, direction):
    """It may be negative. The degree is a run-time value, so one kernel serves them all."""
    total = gw.array([0.5, 0.5, 0.5])
    for degree, functions in enumerate(basis(*direction)):
        if len(coefficients) >= (degree + 1) ** 2:
            for k, function in enumerate(functions):
                total += function * coefficients[degree**2 + k]
    return total


def colour_backward(coefficients, direction, colour_grad, coefficients_grad):
    """Fills `coefficients_grad`, and gives the direction's gradient."""
    x, y, z = direction
    # A tiny imaginary step gives a polynomial's derivative, with nothing subtracted and so nothing lost.
    stepped = basis(x + _STEP * 1j, y, z), basis(x, y + _STEP * 1j, z), basis(x, y, z + _STEP * 1j)
    direction_grad = gw.array([0.0, 0.0, 0.0])
    for degree, functions in enumerate(basis(x, y, z)):
        if len(coefficients) >= (degree + 1) ** 2:
            for k, function in enumerate(functions):
                coefficients_grad[degree**2 + k] = function * colour_grad
                slopes = gw.array([along[degree][k].imag for along in stepped])
                direction_grad += slopes * (coefficients[degree**2 + k] @ colour_grad)
    return direction_grad / _STEP


def for_colours(colours):
    """The coefficients, of degree 0, for an (N, 3) array of colours from 0 to 1."""
    return (colours[:, None] - 0.5) / CONSTANT
