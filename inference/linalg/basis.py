"""A sparse orthonormal basis of the vectors that sum to zero within groups."""

import numpy as np
from scipy import sparse


def zero_sum_basis(group: np.ndarray) -> sparse.csr_array:
    """Haar wavelets: halve each group again and again, and contrast the halves.

    Each row has about log₂(group size) entries, so `u[index]` keeps a sparse design.
    """
    order = np.argsort(group, kind="stable")
    high = np.cumsum(np.bincount(group))
    low = high - np.bincount(group)
    levels = [sparse.csc_array((len(group), 0))]
    while (wide := high - low > 1).any():
        low, high = low[wide], high[wide]
        size, middle = high - low, (low + high) // 2
        column = np.repeat(np.arange(len(low)), size)
        at = np.arange(size.sum()) + (high - np.cumsum(size))[column]
        ratio = np.sqrt((high - middle) / (middle - low))[column]
        values = np.where(at < middle[column], ratio, -1 / ratio) / np.sqrt(size)[column]
        levels.append(sparse.csc_array((values, (order[at], column)), (len(group), len(low))))
        low, high = np.concatenate([low, middle]), np.concatenate([middle, high])
    return sparse.hstack(levels, format="csr")
