"""A model with its Gaussian block integrated out, as a function of the remaining sites."""

from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.primitives import Messenger

from ..linalg.accurate import EPSILON
from ..linalg.arrays import NUMPY, Arrays, summing
from ..linalg.base import Plan, SingularError
from ..linalg.choose import QUICK_IN_A_BATCH, TAIL_LIMIT, plan
from ..linalg.qr import ByQR
from ..linalg.system import System
from ..model.structure import improper, zero_sum_groups
from ..tracing import forms
from ..tracing.monomials import OVER
from .constant import finite
from .design import FULL
from .origin import shifted_monomials
from .rows import RowBlock, Rows, stacked
from .varying import VaryingReader

_FAR = 30  # sds from zero; a nearer coordinate may have a prior that shrinks it to zero exactly
_SPREAD_DRAWS = 8  # that show roughly where a coordinate lies


class Collapsed:
    """The marginal density of the sampled sites, and the block given them."""

    def __init__(self, reader: VaryingReader, rows: Rows | None = None) -> None:
        """`rows` stands in for the reader's own, if those are only the first of many."""
        self.analysis, self.sampled, self.size = reader.analysis, reader.sampled, reader.size
        self._shapes = {name: self.analysis.shapes[name] for name in self.analysis.block}
        if not reader.sites:
            raise improper(self.analysis.call, self._shapes, SingularError(np.ones(self.size)))
        rows = finite(rows or reader.rows(reader.sites), self.analysis.call)
        self._whole, self._log_norm = stacked(rows.blocks), rows.log_norm
        self._monomials, self._zero_sum = reader.monomials, zero_sum_groups(self.analysis)
        self._reciprocals = self._monomials.reciprocals(np.unique(self._whole.group))
        linear, logged = np.flatnonzero(rows.linear), np.flatnonzero(rows.counts)

        # Rows are compressed while each still has one scale, and only then divided by it. Sparse
        # ones stay as they are, unless QR will take them anyway.
        height = min(rows.height, len(self._whole.keys) * len(logged))
        self._compressed_from = 0.0 if height * self.size**2 < QUICK_IN_A_BATCH else FULL
        matrix, keys = self._divided(self._whole.compressed(self._compressed_from))
        self._origin = np.zeros((self.size, 1))  # from which the plan counts the coordinates
        values = {
            name: forms.gathered(f.size, *forms.entries(f)) for name, f in reader.embedded.items()
        }
        used = [
            self._monomials.split(k.ravel())[0] for k in (keys, *(v.keys for v in values.values()))
        ]
        # From here on, φ holds only these coefficients.
        self._wanted = np.unique(np.concatenate([[0], *used, linear, logged]))
        self.coefficients = reader.coefficients(self._wanted)
        place, shape = np.searchsorted(self._wanted, linear), (1, len(self._wanted))
        self._linear = summing(np.zeros_like(place), place, rows.linear[linear], shape)
        self._logged, self._counts = np.searchsorted(self._wanted, logged), rows.counts[logged]
        self._embedded = {name: self._as_system(*block) for name, block in values.items()}
        self.plan: Plan = plan(self._as_system(matrix, keys))

    def _divided(self, block: RowBlock) -> tuple[Any, np.ndarray]:
        entries = block.matrix.tocoo()
        keys = self._monomials.combine(block.keys[entries.col], block.group[entries.row], OVER)
        return forms.gathered(block.matrix.shape[0], entries.row, keys, entries.data)

    def _as_system(self, matrix: Any, keys: np.ndarray) -> System:
        coefficient, coordinate = self._monomials.split(keys.ravel())
        monomials = np.searchsorted(self._wanted, coefficient), coordinate
        may_vanish = ~np.isin(coefficient, self._reciprocals)
        shapes = list(self._shapes.values())
        return System([matrix], shapes, self._zero_sum, 0, monomials, may_vanish)

    def check_plan(self, phi: np.ndarray, *, typical: bool) -> bool:
        """Give up speed where digits would go, and refuse a block that even then has none left.

        Returns whether the plan has changed. If φ is not `typical` of the posterior, only a flat
        prior is a reason to refuse.
        """
        if not np.isfinite(phi).all() or self._zero_sum is not None:
            return False
        delicate = self.plan.loses_digits(phi)
        if changed := delicate and self.size <= TAIL_LIMIT:
            self.plan = ByQR(self._as_system(*self._divided(self._whole.compressed())))
        # The batched QR does not look at its pivots.
        unchecked = delicate or isinstance(self.plan, ByQR)
        if unchecked and (typical or self.analysis.structure.flat_sites):
            try:
                self.plan.factor(phi)
            except SingularError as error:
                raise improper(self.analysis.call, self._shapes, error) from None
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
        if self._zero_sum is not None:
            far &= self._zero_sum < 0
        if far.any():
            self._origin = np.where(far, z.mean(1), 0.0)[:, None]
            matrix, keys, group = self._whole
            self._whole = RowBlock(*shifted_monomials(matrix, keys, self._origin[:, 0]), group)
            rows = self._divided(self._whole.compressed(self._compressed_from))
            self.plan = plan(self._as_system(*rows))
        return bool(far.any())

    def _draws(self, phi: np.ndarray, n: int) -> np.ndarray:
        return self.log_density(NUMPY, np.tile(phi[:, None], n), np.random.default_rng(0))[1]

    def log_density(
        self, on: Arrays, phi: Any, rng: np.random.Generator | None = None
    ) -> tuple[Any, Any]:
        """Of the Gaussian sites, at each column of φ; with `rng`, also a draw of the block."""
        free = self.size - (0 if self._zero_sum is None else self._zero_sum.max() + 1)
        energy, draws = self.plan.integrate(on, phi, rng)
        logs = self._normaliser(on, phi) + (free * np.log(2 * np.pi) - energy) / 2
        return logs, None if draws is None else draws + self._origin

    def log_joint(self, phi: np.ndarray, z: np.ndarray) -> float:
        """The density of the Gaussian sites at one φ, and the block at z of shape (size, 1)."""
        squares = (self.plan.system.residuals(NUMPY, phi[:, None], z - self._origin) ** 2).sum()
        return self._normaliser(NUMPY, phi[:, None])[0] - squares / 2

    def _normaliser(self, on: Arrays, phi: Any) -> Any:
        logs = (self._counts[:, None] * on.xp.log(phi[self._logged])).sum(0)
        return self._log_norm + on.product(self._linear, phi)[0] - logs

    def block(self, phi: np.ndarray, z: np.ndarray) -> dict[str, np.ndarray]:
        """The block's sites, of shape (batch, ...), from coordinates of shape (size, batch)."""
        ends = np.cumsum([prod(shape) for shape in self._shapes.values()])
        found = dict(zip(self.analysis.block, np.split(z, ends[:-1]), strict=True))
        found |= {name: system.residuals(NUMPY, phi, z) for name, system in self._embedded.items()}
        return {
            name: x.T.reshape(z.shape[1], *self.analysis.call.sites[name].shape)
            for name, x in found.items()
        }

    def rest(self) -> dict[str, Any]:
        """The model without its Gaussian sites' densities. It returns the sampled sites' values."""
        analysis = self.analysis
        hidden = {*analysis.block, *analysis.call.named("deterministic")}
        hidden |= analysis.residuals.keys() - set(self.sampled)
        zeros = {name: jnp.zeros(analysis.call.sites[name].shape) for name in analysis.block}
        hide = _Hide(hidden, analysis.residuals.keys() & set(self.sampled))
        with hide, handlers.trace() as trace:
            handlers.substitute(analysis.call.run, zeros)()
        return {name: trace[name]["value"] for name in self.sampled}


class _Hide(Messenger):
    """Hide some sites, and take the density from others, which the rows already count."""

    def __init__(self, hidden: set[str], counted: set[str]) -> None:
        super().__init__()
        self.hidden, self.counted = hidden, counted

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "deterministic") and msg["name"] in self.hidden:
            msg["stop"] = True
        elif msg["type"] == "sample" and msg["name"] in self.counted:
            msg["fn"] = msg["fn"].mask(False)
