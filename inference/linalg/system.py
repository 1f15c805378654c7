"""The rows of a Gaussian density, which may depend on a vector of coefficients φ."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from scipy import sparse

from .arrays import Arrays, summing


@dataclass(frozen=True, eq=False)
class System:
    """The density ∝ exp(−½‖A(φ) z + b(φ)‖²) of the coordinates z.

    Attributes:
        blocks: dense or CSR matrices, which give the residuals when stacked and multiplied by the
            monomials.
        shapes: those of the sites that make up z.
        zero_sum: for each coordinate, the group in which it must sum to zero, or -1.
        prior_blocks: how many of the leading blocks are known to be the prior's.
        monomials: for each column, the numbers c and j of its monomial φ[c] · z[j], where z[size]
            is 1. Without them the system is constant, and its blocks are the rows [A b].
        may_vanish: for each column, whether its coefficient can be zero at some φ.
    """

    blocks: Sequence[Any]
    shapes: Sequence[tuple[int, ...]]
    zero_sum: np.ndarray | None = None
    prior_blocks: int = 0
    monomials: tuple[np.ndarray, np.ndarray] | None = None
    may_vanish: np.ndarray | bool = False

    @property
    def is_constant(self) -> bool:
        return self.monomials is None

    @cached_property
    def size(self) -> int:
        return sum(map(prod, self.shapes))

    @cached_property
    def height(self) -> int:
        return sum(block.shape[0] for block in self.blocks)

    @property
    def qr_work(self) -> int:
        """About half the operations of one dense QR factorisation."""
        return self.height * self.size**2

    @property
    def prior(self) -> Sequence[Any]:
        return self.blocks[: self.prior_blocks]

    @property
    def data(self) -> Sequence[Any]:
        return self.blocks[self.prior_blocks :]

    @property
    def coefficient(self) -> np.ndarray:
        return self.monomials[0] if self.monomials else np.zeros(self.size + 1, int)

    @property
    def coordinate(self) -> np.ndarray:
        return self.monomials[1] if self.monomials else np.arange(self.size + 1)

    @cached_property
    def matrix(self) -> sparse.csr_array:
        """All the blocks as one."""
        return self.stacked(self.blocks)

    def stacked(self, blocks: Sequence[Any]) -> sparse.csr_array:
        """Some of the blocks, or none, as one sparse matrix."""
        if len(blocks) == 1:
            return sparse.csr_array(blocks[0])
        empty = sparse.csr_array((0, self.blocks[0].shape[1]))
        return sparse.vstack([empty, *map(sparse.csr_array, blocks)], "csr")

    def at(self, phi: np.ndarray | None) -> System:
        """The constant system that one φ gives."""
        if self.monomials is None:
            return self
        assert phi is not None
        count = len(self.coordinate)
        shape = (count, self.size + 1)
        weights = summing(np.arange(count), self.coordinate, phi[self.coefficient], shape)
        return System([self.matrix @ weights], self.shapes, self.zero_sum)

    def monomials_at(self, on: Arrays, phi: Any, z: Any) -> Any:
        """For φ of shape (coefficients, batch) and z of shape (size, batch)."""
        padded = on.xp.concatenate([z, on.xp.ones((1, z.shape[1]))])
        return phi[self.coefficient] * padded[self.coordinate]

    def residuals(self, on: Arrays, phi: Any, z: Any) -> Any:
        return on.product(self.matrix, self.monomials_at(on, phi, z))

    def densifier(self, rows: np.ndarray) -> sparse.csr_array:
        """The map from φ to these rows of [A b], flattened."""
        entries = self.matrix[rows].tocoo()
        flat = entries.row.astype(int) * (self.size + 1) + self.coordinate[entries.col]
        shape = (len(rows) * (self.size + 1), self.coefficient.max() + 1)
        return summing(flat, self.coefficient[entries.col], entries.data, shape)
