"""HDR pictures as a player shows them on an ordinary screen.

The signal becomes light as in ITU-R BT.2100, with white at BT.2408's 203 nits. BT.2390's curve
rolls the highlights off, and the colours are converted to BT.709 with a gamma of 2.4.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from fastdet_kernels.cpu.codegen.jit import HALF, ONE, ZERO, Array, compiled, inlined

_PQ, _HLG, _BT709, _DISPLAY_P3 = 16, 18, 1, 12  # Transfers and primaries in ITU-T H.273.
HDR_TRANSFERS = (_PQ, _HLG)

_WHITE_NITS, _PEAK_NITS = 203, 1000
_STEPS = 4096  # The last index of the tables that are looked up by light.
# The constants of the PQ curve, under their names in BT.2100.
_M1, _M2, _C1, _C2, _C3 = 2610 / 16384, 2523 / 32, 107 / 128, 2413 / 128, 2392 / 128
_LUMA = np.float32(0.2627), np.float32(0.678), np.float32(0.0593)
# Matrices from linear RGB with these primaries to linear RGB with BT.709's.
_FROM_BT2020 = [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
_FROM_P3 = [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]]


def tone_mapped(rgb: Sequence[Array], bits: int, transfer: int, primaries: int) -> Array:
    """8-bit BGR for an HDR signal, given as red, green and blue full-range planes of `bits`."""
    gamut = {_BT709: np.eye(3), _DISPLAY_P3: _FROM_P3}.get(primaries, _FROM_BT2020)
    shown = np.empty((*rgb[0].shape, 3), np.uint8)
    red, green, blue = rgb
    _map_tones(red, green, blue, _tables(bits, transfer), np.array(gamut, np.float32), shown)
    return shown


class _Tables(NamedTuple):
    """The look-up tables of the tone mapping, in the order in which a pixel meets them.

    Light is measured as a share of a screen's peak. A table that is looked up by light is indexed
    by its square root, which gives the shadows finer steps.
    """

    light: Array
    """The light that each value of the signal stands for."""
    display_gain: Array
    """The gain at each luminance. It adds the contrast that HLG leaves to the screen."""
    roll_off: Array
    """The gain that fits a pixel to an ordinary screen, by the light of its brightest channel."""
    level: Array
    """The 8-bit value for each amount of light on the ordinary screen."""


@cache
def _tables(bits: int, transfer: int) -> _Tables:
    signal, share = np.linspace(0, 1, 2**bits), np.linspace(0, 1, _STEPS + 1) ** 2
    if transfer == _PQ:
        light, display_gain = _pq_to_nits(signal) / _PEAK_NITS, np.ones_like(share)
    else:
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light, display_gain = np.where(signal <= 0.5, signal**2 / 3, highlights), share**0.2
    lit = np.maximum(share, share[1])
    roll_off = _rolled_off(lit * _PEAK_NITS) / _WHITE_NITS / lit
    floats = (x.astype(np.float32) for x in (light, display_gain, roll_off))
    return _Tables._make([*floats, np.rint(255 * share ** (1 / 2.4)).astype(np.uint8)])


def _pq_to_nits(signal: Array) -> Array:
    root = signal ** (1 / _M2)
    return np.asarray(10000 * (np.maximum(root - _C1, 0) / (_C2 - _C3 * root)) ** (1 / _M1))


def _nits_to_pq(nits: Array | float) -> Array:
    power = (nits / 10000) ** _M1
    return np.asarray(((_C1 + _C2 * power) / (1 + _C3 * power)) ** _M2)


def _rolled_off(nits: Array) -> Array:
    """`nits`, unchanged up to a knee, and above it bent so that the HDR peak becomes white."""
    peak = _nits_to_pq(_PEAK_NITS)
    signal, white = _nits_to_pq(nits) / peak, _nits_to_pq(_WHITE_NITS) / peak
    knee = 1.5 * white - 0.5
    t = (signal - knee) / (1 - knee)
    spline = knee + t * (1 - t) ** 2 * (1 - knee) + t**2 * (3 - 2 * t) * (white - knee)
    return _pq_to_nits(np.where(t < 0, signal, spline) * peak)


@inlined
def _table_index(share: np.float32) -> np.uint32:
    return np.uint32(np.int32(np.sqrt(min(max(share, ZERO), ONE)) * np.float32(_STEPS) + HALF))


@compiled
def _map_tones(
    red: Array, green: Array, blue: Array, tables: _Tables, gamut: Array, bgr: Array
) -> None:
    """Fill `bgr`. Look-ups and arithmetic have separate loops, so that the latter is vectorised."""
    light, display_gain, roll_off, level = tables
    width, brightest = red.shape[1], np.uint32(len(light) - 1)
    r, g, b, gain = [np.empty(width, np.float32) for _ in range(4)]
    first, second, third = [np.empty(width, np.uint32) for _ in range(3)]
    (rr, rg, rb), (gr, gg, gb), (br, bg, bb) = gamut
    for y in range(len(red)):
        for x in range(width):
            r[x] = light[min(red[y, x], brightest)]
            g[x] = light[min(green[y, x], brightest)]
            b[x] = light[min(blue[y, x], brightest)]
        for x in range(width):
            first[x] = _table_index(_LUMA[0] * r[x] + _LUMA[1] * g[x] + _LUMA[2] * b[x])
        for x in range(width):
            gain[x] = display_gain[first[x]]
        for x in range(width):
            r[x], g[x], b[x] = (
                gain[x] * (rr * r[x] + rg * g[x] + rb * b[x]),
                gain[x] * (gr * r[x] + gg * g[x] + gb * b[x]),
                gain[x] * (br * r[x] + bg * g[x] + bb * b[x]),
            )
            first[x] = _table_index(max(r[x], g[x], b[x]))
        for x in range(width):
            gain[x] = roll_off[first[x]]
        for x in range(width):
            first[x], second[x] = _table_index(gain[x] * b[x]), _table_index(gain[x] * g[x])
            third[x] = _table_index(gain[x] * r[x])
        row = bgr[y]
        for x in range(width):
            row[x, 0], row[x, 1], row[x, 2] = level[first[x]], level[second[x]], level[third[x]]
