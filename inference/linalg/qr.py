"""The plan for few coordinates, dense rows or ill-conditioned ones. It keeps the most digits."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from .arrays import Arrays
from .base import Factor, Plan
from .dense import DENSE_LIMIT, Triangular


class ByQR(Plan):
    name = "QR"
    differentiable = True

    def factor(self, phi: np.ndarray | None = None) -> Factor:
        system, size = self.system.at(phi), self.system.size
        if size > DENSE_LIMIT:
            raise ValueError(
                f"{size:,} densely coupled coordinates are past the limit of {DENSE_LIMIT:,}. Use "
                "fewer columns, a sparse design, or a proper prior with fewer rows than columns."
            )
        return Triangular(list(system.blocks), size)

    def integrate(self, on: Arrays, phi: Any, rng: np.random.Generator | None) -> tuple[Any, Any]:
        xp, size, batch = on.xp, self.system.size, phi.shape[1]
        height = self.system.height
        rows = on.product(self._dense, phi[: self._dense.shape[1]]).T.reshape(
            batch, height, size + 1
        )
        # A last row with residual 1 keeps the stack of full rank, as its derivative needs.
        extra = np.zeros((max(size + 1 - height, 1), size + 1))
        extra[-1, -1] = 1.0
        upper = xp.linalg.qr(
            xp.concatenate([rows, xp.broadcast_to(extra, (batch, *extra.shape))], 1), mode="r"
        )
        pivots = xp.diagonal(upper, 0, 1, 2)
        energy = pivots[:, -1] ** 2 - 1 + 2 * xp.log(xp.abs(pivots[:, :-1])).sum(1)
        if rng is None:
            return energy, None
        right = rng.standard_normal((batch, size, 1)) - upper[:, :-1, -1:]
        return energy, on.solve(upper[:, :-1, :-1], right, lower=False)[..., 0].T

    @property
    def width(self) -> int:
        return (self.system.height + self.system.size + 1) * (self.system.size + 1)

    @property
    def dense_work(self) -> int:
        return 3 * self.system.qr_work

    @cached_property
    def _dense(self) -> sparse.csr_array:
        return self.system.densifier(np.arange(self.system.height))
