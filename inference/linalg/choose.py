"""Choose the plan for a system, from the shape and the sparsity of its rows.

A constant system is factored once, so it can afford QR at a size where a sampler, which integrates
at thousands of φ, cannot. That is the only reason for the pairs of thresholds here.
"""

import numpy as np

from .base import NothingToSolve, Plan
from .cholesky import ByCholesky
from .lanes import ByLanes, first_lane
from .qr import ByQR
from .sparse import BySparseLU
from .system import System
from .woodbury import ByWoodbury

TAIL_LIMIT = 3000  # densely coupled coordinates in a batch: each φ then takes about 0.1 s
# In rows × columns², the work of a QR that is too quick to be worth saving.
QUICK_IN_A_BATCH = 3e4  # some ten microseconds for each φ
_QUICK_ONCE = 4e9  # a fraction of a second
# Shares of nonzero entries.
_THIN = 0.02  # of all rows; with more, a sparse factor fills in and is slower than a dense one
_FULL = 0.1  # of the data's rows; with more, Woodbury's dense products waste little
_GRAM_LIMIT = 5 * 10**7  # pairs of monomials that share a row, which take about 1 GB to list
_SPARSE_COST = 20  # dense operations that take as long as one on a sparse matrix


def plan(system: System) -> Plan:
    """The quickest plan that suits the system."""
    if not system.size:
        return NothingToSolve(system)
    if system.is_constant and (lanes := first_lane(system)):
        return ByLanes(system, plan(lanes[0]), lanes[1])
    if system.zero_sum is not None:
        return BySparseLU(system)
    if _suits_woodbury(woodbury := ByWoodbury(system)):
        return woodbury
    if _suits_qr(system):
        return ByQR(system)
    if not system.is_constant and _gram_pairs(system) <= _SPARSE_COST * _GRAM_LIMIT:
        cholesky = ByCholesky(system)
        if cholesky.elimination.tail <= TAIL_LIMIT:
            return cholesky
    return BySparseLU(system)


def _suits_woodbury(woodbury: ByWoodbury) -> bool:
    """Whether the data have few rows beside the coordinates, and the prior is simple."""
    system, size = woodbury.system, woodbury.system.size
    if system.is_constant:
        few = 0 < sum(block.shape[0] for block in system.data) < size
        return few and _suits_qr(system) and woodbury.constant_prior is not None
    extra = system.height - size
    few = 0 < extra < size / 2 and system.matrix.nnz > _FULL * size * extra
    return few and system.qr_work >= QUICK_IN_A_BATCH and woodbury.own_rows is not None


def _suits_qr(system: System) -> bool:
    """Whether the rows are too few or too full for sparsity to pay."""
    size, work = system.size, system.qr_work
    if system.is_constant:  # the `size` of a sparse block counts its stored entries
        stored = sum(block.size for block in system.blocks)
        full_data = sum(block.size - _FULL * block.shape[0] * size for block in system.data) > 0
        return work <= _QUICK_ONCE or stored >= _THIN * system.height * size or full_data
    break_even = min(_GRAM_LIMIT, work / _SPARSE_COST + _SPARSE_COST * size**2)
    return work < QUICK_IN_A_BATCH or (size <= TAIL_LIMIT and _gram_pairs(system) > break_even)


def _gram_pairs(system: System) -> float:
    """A bound on the entries of the Gram matrix of the monomials."""
    lengths = np.diff(system.matrix.indptr).astype(float)
    return min((lengths**2).sum(), len(system.coordinate) ** 2)
