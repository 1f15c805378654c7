"""A model with its Gaussian block integrated out, as a function of the remaining sites."""

from typing import Any

import numpy as np

from ..linalg.accurate import EPSILON
from ..linalg.arrays import NUMPY, Arrays
from ..linalg.base import Plan, SingularError
from ..linalg.choose import TAIL_LIMIT, plan
from ..linalg.qr import ByQR
from ..model.structure import improper
from .joint import Joint
from .origin import shifted_monomials
from .rows import RowBlock, Rows
from .varying import VaryingReader

_FAR = 30  # sds from zero; a nearer coordinate may have a prior that shrinks it to zero exactly
_SPREAD_DRAWS = 8  # that show roughly where a coordinate lies


class Collapsed(Joint):
    """The marginal density of the sampled sites, and the block given them."""

    def __init__(self, reader: VaryingReader, rows: Rows | None = None) -> None:
        super().__init__(reader, rows)
        if self.size and not reader.sites:
            raise improper(self.analysis.call, self.shapes, SingularError(np.ones(self.size)))
        self._origin = np.zeros((self.size, 1))  # from which the plan counts the coordinates
        self.plan: Plan = plan(self.system)

    def check_plan(self, phi: np.ndarray, *, typical: bool) -> bool:
        """Give up speed where digits would go, and refuse a block that even then has none left.

        Returns whether the plan has changed. If φ is not `typical` of the posterior, only a flat
        prior is a reason to refuse.
        """
        if not np.isfinite(phi).all() or self.zero_sum is not None:
            return False
        delicate = self.plan.loses_digits(phi)
        if changed := delicate and self.size <= TAIL_LIMIT:
            self.plan = ByQR(self.as_system(*self.divided(self.whole.compressed())))
        # The batched QR does not look at its pivots.
        unchecked = delicate or isinstance(self.plan, ByQR)
        if unchecked and (typical or self.analysis.structure.flat_sites):
            try:
                self.plan.factor(phi)
            except SingularError as error:
                raise improper(self.analysis.call, self.shapes, error) from None
        return changed

    def rounding(self, phi: np.ndarray, *, from_zero: bool = False) -> float:
        """In noise sds, the rounding error of all the residuals together; 0 where φ has no density.

        It is that of the plan, or with `from_zero` that of the rows as they were first compressed.
        """
        system = self.plan.system
        with np.errstate(all="ignore"):
            z = self._draws(phi, 1) - (0.0 if from_zero else self._origin)
            monomials = phi[system.coefficient] * np.append(z, 1.0)[system.coordinate]
            found = EPSILON * np.linalg.norm(abs(system.matrix) @ np.abs(monomials))
        return float(np.nan_to_num(found, posinf=0.0))

    def move_origin(self, phi: np.ndarray) -> bool:
        """Once, count coordinates that are far from zero at φ from there. True if any moved."""
        if self._origin.any():
            return False
        with np.errstate(all="ignore"):
            z = self._draws(phi, _SPREAD_DRAWS)
            far = np.abs(z.mean(1)) > _FAR * z.std(1)
        if self.zero_sum is not None:
            far &= self.zero_sum < 0
        if far.any():
            self._origin = np.where(far, z.mean(1), 0.0)[:, None]
            matrix, keys, group = self.whole
            self.whole = RowBlock(*shifted_monomials(matrix, keys, self._origin[:, 0]), group)
            rows = self.divided(self.whole.compressed(self.compressed_from))
            self.plan = plan(self.as_system(*rows))
        return bool(far.any())

    def _draws(self, phi: np.ndarray, n: int) -> np.ndarray:
        return self.log_density(NUMPY, np.tile(phi[:, None], n), np.random.default_rng(0))[1]

    def log_density(
        self, on: Arrays, phi: Any, rng: np.random.Generator | None = None
    ) -> tuple[Any, Any]:
        """Of the Gaussian sites, at each column of φ; with `rng`, also a draw of the block."""
        free = self.size - (0 if self.zero_sum is None else self.zero_sum.max() + 1)
        energy, draws = self.plan.integrate(on, phi, rng)
        logs = self.normaliser(on, phi) + (free * np.log(2 * np.pi) - energy) / 2
        return logs, None if draws is None else draws + self._origin

    def log_joint(self, phi: np.ndarray, z: np.ndarray) -> float:
        """The density of the Gaussian sites at one φ, and the block at z of shape (size, 1)."""
        squares = (self.plan.system.residuals(NUMPY, phi[:, None], z - self._origin) ** 2).sum()
        return self.normaliser(NUMPY, phi[:, None])[0] - squares / 2
