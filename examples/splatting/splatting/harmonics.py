"""Colour that depends on the direction of view: real spherical harmonics, in the order and with the signs of 3DGS."""

import math

import gridwork as gw

CONSTANT = math.sqrt(1 / math.pi) / 2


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


def for_colours(colours):
    """The coefficients, of degree 0, for an (N, 3) array of colours from 0 to 1."""
    return (colours[:, None] - 0.5) / CONSTANT
