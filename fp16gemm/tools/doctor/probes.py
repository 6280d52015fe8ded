"""Dot products whose results give away the arithmetic that computed them.

A probe knows nothing of modes or cards: it sees only a `Multiply`. Those that look at operands
look at the left one.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

SIDE = 256
# The product of two float64 matrices of SIDE × SIDE, in the arithmetic under test.
Multiply: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]
# The nonzero terms of one dot product: the two factors at each position along K.
Terms: TypeAlias = Mapping[int, tuple[float, float]]

_MOST_BITS = 53
_LONGEST_BLOCK = 64
# What becomes of 1/4, 1/2, 3/4 and 3/2 of a last place, added to an even number.
_FRACTIONS = (0.25, 0.5, 0.75, 1.5)
_ROUNDINGS = {
    (0, 0, 1, 2): "nearest even",
    (0, 1, 1, 2): "nearest away",
    (0, 0, 0, 1): "toward zero",
}


@dataclasses.dataclass(frozen=True)
class Findings:
    """Bits count the leading one. `block` is the number of products between two roundings."""

    operand_bits: int
    exponent_bits: int
    operand_rounding: str
    accumulator_bits: int
    accumulator_rounding: str
    block: int | None


def _evaluate(multiply: Multiply, sums: Sequence[Terms]) -> np.ndarray:
    """Computes the dot products as the diagonals of matrix products."""
    results = []
    for start in range(0, len(sums), SIDE):
        a, b = np.zeros((2, SIDE, SIDE))
        for i, terms in enumerate(sums[start : start + SIDE]):
            for k, (left, right) in terms.items():
                a[i, k], b[k, i] = left, right
        results.append(np.diagonal(multiply(a, b)))
    return np.concatenate(results)[: len(sums)]


def _leading(passed: np.ndarray) -> int:
    """How many rows pass in full before the first that does not."""
    return int(np.cumprod(passed.reshape(len(passed), -1).all(axis=1)).sum())


def _power(exponent: int, factor: float = 1) -> tuple[float, float]:
    """`factor * 2**exponent` as a product of two like numbers, which suits fp16's range."""
    return factor * 2.0 ** (exponent // 2), 2.0 ** (exponent - exponent // 2)


def _operand_bits(multiply: Multiply) -> int:
    """The longest numbers in [1, 2) that survive. Taking 1 away spares the accumulator a bit."""
    bits = np.arange(2, _MOST_BITS + 1)[:, None]
    odd = np.random.default_rng(0).integers(2 ** (bits - 1), 2**bits, (len(bits), 16)) | 1
    values = odd / 2.0 ** (bits - 1)
    found = _evaluate(multiply, [{0: (x, 1), 1: (-1, 1)} for x in values.flat])
    return 1 + _leading(found.reshape(values.shape) == values - 1)


def _exponent_bits(multiply: Multiply) -> int:
    """The widest exponent field whose largest power of two survives as an operand."""
    tops = [2 ** (bits - 1) - 1 for bits in range(2, 12)]
    # One at a time, since neighbours may share a scale.
    found = np.concatenate([_evaluate(multiply, [{0: (2.0**top, 0.25)}]) for top in tops])
    return 1 + _leading(found == [2.0 ** (top - 2) for top in tops])


def accumulator_bits(multiply: Multiply) -> int:
    """Adds a large term and a small one, and takes the large one away, each in its own block.

    The rounding of the result to its dtype cannot pass for a narrow accumulator, since the
    result is just the small term or zero.
    """
    gaps, drops = (32, _LONGEST_BLOCK), np.arange(1, _MOST_BITS + 1)
    sums = [
        {0: _power(14), gap: _power(14 - drop), 2 * gap: _power(14, -1)}
        for drop in drops.tolist()
        for gap in gaps
    ]
    found = _evaluate(multiply, sums).reshape(-1, len(gaps))
    return 1 + _leading(found == 2.0 ** (14 - drops[:, None]))


def is_staged(multiply: Multiply) -> bool:
    """Whether a term that an fp16 accumulator would drop survives, 128 products after the first."""
    return _evaluate(multiply, [{0: _power(14), SIDE // 2: _power(0)}])[0] > 2.0**14


def _rounding(multiply: Multiply, last_place: float, terms: Callable[[int, float], Terms]) -> str:
    sums = [terms(sign, fraction) for sign in (1, -1) for fraction in _FRACTIONS]
    up, down = _evaluate(multiply, sums).reshape(2, -1) / last_place
    return _ROUNDINGS.get(tuple(up), "other") if np.array_equal(up, -down) else "other"


def _operand_rounding(multiply: Multiply, bits: int) -> str:
    if bits >= _MOST_BITS:
        return "none"
    place = 2.0 ** (1 - bits)
    return _rounding(
        multiply, place, lambda sign, part: {0: (sign * (1 + part * place), 1), 1: (-sign, 1)}
    )


def _accumulator_rounding(multiply: Multiply, bits: int) -> str:
    def terms(sign: int, fraction: float) -> Terms:
        small = _power(15 - bits, sign * fraction)
        return {0: _power(14, sign), 32: small, 64: _power(14, -sign)}

    return _rounding(multiply, 2.0 ** (15 - bits), terms)


def _block(multiply: Multiply, bits: int) -> int | None:
    """A small sum survives two large neighbours that cancel, unless a rounding falls between them.

    Each is 1.5 × 1.5: large enough to push the sum out of the accumulator, while its operands'
    exponents still leave room for it in the adder of any tensor core.
    """
    small, large = _power(15 - bits), 1.5 * 2.0**7
    edges = np.arange(2, _LONGEST_BLOCK + 2)
    sums = [{0: small, int(k - 1): (large, large), int(k): (-large, large)} for k in edges]
    return math.gcd(*edges[_evaluate(multiply, sums) != math.prod(small)]) or None


def measure(multiply: Multiply) -> Findings:
    operand, accumulator = _operand_bits(multiply), accumulator_bits(multiply)
    return Findings(
        operand_bits=operand,
        exponent_bits=_exponent_bits(multiply),
        operand_rounding=_operand_rounding(multiply, operand),
        accumulator_bits=accumulator,
        accumulator_rounding=_accumulator_rounding(multiply, accumulator),
        block=_block(multiply, accumulator),
    )
