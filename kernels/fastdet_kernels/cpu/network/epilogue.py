"""The activation that ends a layer. Every kernel applies it through here, before it stores.

No activation hides a value that is not finite, which is how a fault reaches the heads.
"""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from fastdet_kernels.cpu.codegen.tracing import Int, Variable, as_int, loop, subroutine, when
from fastdet_kernels.cpu.codegen.vectors import WIDTH, Floats, Vector, as_vector

_LN2 = math.log(2)
_LN2_HIGH = 355 / 512  # Few bits, so that its multiples are exact.
# Adding this to a float rounds it, and leaves it in the lowest bits as the exponent of a float.
_ROUNDER = 1.5 * 2**23 + 127
# Within a float's rounding of e^x, as far as half a doubling from 0.
_SERIES = Chebyshev.interpolate(np.exp, 5, (-_LN2 / 2, _LN2 / 2)).convert(kind=Polynomial).coef
# Vectors that are taken in turns, since each instruction of one waits for the one before.
_TOGETHER = 8


class Curve(IntEnum):
    NONE, LEAKY, RELU6, LOGISTIC, SWISH, MISH = range(6)


class Activation(NamedTuple):
    curve: Int
    slope: Vector
    """Below 0, for LEAKY: from 0 (ReLU) to 1. It is 1 for the other curves."""

    @property
    def is_curved(self) -> Int:
        return self.curve > Curve.LEAKY

    def straight(self, x: Vector) -> Vector:
        """The whole of a LEAKY activation. For any other, it changes nothing."""
        return x.at_least(x * self.slope)


def activated(values: Sequence[Vector], activation: Activation) -> list[Vector]:
    """Curves need many registers and much code, so the values meet theirs on the stack."""
    results = [Variable(x) for x in values]
    with when(activation.is_curved):
        stack = Floats.on_stack(len(values) * WIDTH)
        for index, value in enumerate(values):
            stack[index * WIDTH] = value
        apply_curve(stack, as_int(len(values) * WIDTH), activation.curve)
        for index, result in enumerate(results):
            result.value = stack[index * WIDTH]
    with when(activation.curve.equals(Curve.LEAKY)):
        for result in results:
            result.value = activation.straight(result.value)
    return [x.value for x in results]


def exp(x: Vector, sign: int = 1) -> Vector:
    """e^(sign * x), for x within 80 of 0: a power of two, times a short series for the rest."""
    rounded = x.times_plus(sign / _LN2, as_vector(_ROUNDER))
    twos = rounded - _ROUNDER
    rest = twos.times_plus(sign * (_LN2_HIGH - _LN2), twos.times_plus(-sign * _LN2_HIGH, x))
    terms = [as_vector(term * sign**power) for power, term in enumerate(_SERIES)]
    series = reduce(lambda total, term: total.times_plus(rest, term), reversed(terms))
    return series * rounded.as_exponent()


def _over_logistic(x: Vector) -> Vector:
    # Beyond these limits, the logistic function is as good as 0 or 1.
    return exp(x.at_least(-60).at_most(20), sign=-1) + 1


def logistic(x: Vector) -> Vector:
    return as_vector(1) / _over_logistic(x)


def _mish(x: Vector) -> Vector:
    """x * tanh(log(1 + e^x)), with one exponential."""
    grown = exp(x.at_least(-60).at_most(20))
    squared = grown * (grown + 2)
    return x * (squared / (squared + 2))


# x * 0 turns infinity into NaN, where a bounded result would hide it.
_CURVES: dict[Curve, Callable[[Vector], Vector]] = {
    Curve.RELU6: lambda x: x.at_least(0).at_most(6) + x * 0,
    Curve.LOGISTIC: lambda x: logistic(x) + x * 0,
    Curve.SWISH: lambda x: x / _over_logistic(x),
    Curve.MISH: _mish,
}


@subroutine
def apply_curve(values: Floats, floats: Int, curve: Int) -> None:
    """In place, on whole vectors. For NONE and LEAKY it does nothing."""
    in_groups = floats // (_TOGETHER * WIDTH) * (_TOGETHER * WIDTH)
    for kind, function in _CURVES.items():
        with when(curve.equals(kind)):
            for first in loop(0, in_groups, _TOGETHER * WIDTH):
                values[first] = function(values.vectors(first, _TOGETHER))
            for first in loop(in_groups, floats, WIDTH):
                values[first] = function(values[first])
