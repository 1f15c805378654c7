"""Products with seven more digits than float64 keeps, for residuals whose terms nearly cancel."""

from collections.abc import Iterable
from typing import Any

import numpy as np

EPSILON = float(np.finfo(float).eps)
# The leading bits that are split off each factor. Their products add up within 53 bits, so exactly.
_OF_THE_MATRIX, _OF_THE_VECTOR = 26, 24
_IN_CACHE = 2**16  # entries of a chunk of rows


def product_in_parts(matrix: Any, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`matrix @ vector` as an exact part and a small one. The matrix is dense or CSR."""
    mantissa, exponent = np.frexp(vector)
    units = np.ldexp(1.0 * (vector != 0), exponent)
    head = np.round(mantissa * 2**_OF_THE_VECTOR) / 2**_OF_THE_VECTOR
    exact, small = np.empty((2, matrix.shape[0]))
    step = _IN_CACHE * len(exact) // max(matrix.size, 1) + 1
    for start in range(0, len(exact), step):
        terms = matrix[part := slice(start, start + step)] * units
        # Adding a large number rounds all the terms of a row to one grid.
        large = (terms != 0) * (abs(terms).sum(1) * 2.0 ** (53 - _OF_THE_MATRIX))[:, None]
        leading = (terms + large) - large
        exact[part] = leading @ head
        small[part] = leading @ (mantissa - head) + (terms - leading) @ mantissa
    return exact, small


def accurate_sum(parts: Iterable[np.ndarray]) -> np.ndarray:
    """The sum of some arrays, with the rounding error of each addition carried along."""
    total = lost = np.zeros(())
    for part in parts:
        rounded = total + part
        taken = rounded - total
        total, lost = rounded, lost + ((total - (rounded - taken)) + (part - taken))
    return total + lost


def accurate_product(matrix: Any, vector: np.ndarray) -> np.ndarray:
    """`matrix @ vector`, rounded only at the end."""
    return np.add(*product_in_parts(matrix, vector))
