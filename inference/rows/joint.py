"""The joint density of a model in three parts: its Gaussian rows, its predictors, and the rest."""

from math import prod
from typing import Any

import numpy as np
from scipy import sparse

from ..linalg.arrays import NUMPY, Arrays, summing
from ..linalg.choose import QUICK_IN_A_BATCH
from ..linalg.system import System
from ..model.hiding import run_without
from ..model.structure import zero_sum_groups
from ..tracing import forms
from ..tracing.distinct import distinct_sparse_rows
from ..tracing.monomials import OVER
from .constant import finite
from .design import FULL
from .rows import ONE_GROUP, RowBlock, Rows, stacked
from .varying import VaryingReader


class Joint:
    """What was read from a model, as functions of the coefficients φ and the coordinates z.

    Attributes:
        whole: the Gaussian sites' rows, before they are divided by their scales.
        system: the whitened residuals of the Gaussian sites.
        predictors: the distinct entries of the predictors of the analysis's `likelihood`.
        predictor_rows: which of them each entry is, with the predictors flattened and joined.
        coefficients: the JAX function from the sampled sites' values to φ.
    """

    def __init__(self, reader: VaryingReader, rows: Rows | None = None) -> None:
        """`rows` stands in for the reader's own, if those are only the first of many."""
        self.analysis, self.sampled, self.size = reader.analysis, reader.sampled, reader.size
        self.shapes = {name: self.analysis.shapes[name] for name in self.analysis.block}
        rows = finite(rows or reader.rows(reader.sites), self.analysis.call)
        no_rows = RowBlock(sparse.csr_array((0, 1)), np.array([self.size]), ONE_GROUP)
        self.whole, self._log_norm = stacked(rows.blocks or [no_rows]), rows.log_norm
        self._monomials, self.zero_sum = reader.monomials, zero_sum_groups(self.analysis)
        self._reciprocals = self._monomials.reciprocals(np.unique(self.whole.group))
        linear, logged = np.flatnonzero(rows.linear), np.flatnonzero(rows.counts)

        # Rows are compressed while each still has one scale, and only then divided by it. Sparse
        # ones stay as they are, unless QR will take them anyway.
        height = min(rows.height, len(self.whole.keys) * len(logged))
        self.compressed_from = 0.0 if height * self.size**2 < QUICK_IN_A_BATCH else FULL
        residuals = self.divided(self.whole.compressed(self.compressed_from))
        predictors, *values = (
            forms.gathered(form.size, *forms.entries(form))
            for form in (reader.predictors, *reader.embedded.values())
        )
        used = [self._monomials.split(x.keys.ravel())[0] for x in (residuals, predictors, *values)]
        # From here on, φ holds only these coefficients.
        self._wanted = np.unique(np.concatenate([[0], *used, linear, logged]))
        self.coefficient_count = len(self._wanted)
        self.coefficients = reader.coefficients(self._wanted)
        place, shape = np.searchsorted(self._wanted, linear), (1, len(self._wanted))
        self._linear = summing(np.zeros_like(place), place, rows.linear[linear], shape)
        self._logged, self._counts = np.searchsorted(self._wanted, logged), rows.counts[logged]
        self._embedded = {
            name: self.as_system(*x) for name, x in zip(reader.embedded, values, strict=True)
        }
        first, self.predictor_rows = distinct_sparse_rows(predictors[0])
        self.system = self.as_system(*residuals)
        self.predictors = self.as_system(predictors[0][first], predictors[1])

    def divided(self, block: RowBlock) -> forms.Block:
        entries = block.matrix.tocoo()
        keys = self._monomials.combine(block.keys[entries.col], block.group[entries.row], OVER)
        return forms.gathered(block.matrix.shape[0], entries.row, keys, entries.data)

    def as_system(self, matrix: Any, keys: np.ndarray) -> System:
        coefficient, coordinate = self._monomials.split(keys.ravel())
        monomials = np.searchsorted(self._wanted, coefficient), coordinate
        may_vanish = ~np.isin(coefficient, self._reciprocals)
        shapes = list(self.shapes.values())
        return System([matrix], shapes, self.zero_sum, 0, monomials, may_vanish)

    def normaliser(self, on: Arrays, phi: Any) -> Any:
        """The log density of the Gaussian sites where all their residuals are zero."""
        logs = (self._counts[:, None] * on.xp.log(phi[self._logged])).sum(0)
        return self._log_norm + on.product(self._linear, phi)[0] - logs

    def block(self, phi: np.ndarray, z: np.ndarray) -> dict[str, np.ndarray]:
        """The block's sites, of shape (batch, ...), from coordinates of shape (size, batch)."""
        ends = np.cumsum([prod(shape) for shape in self.shapes.values()], dtype=int)
        found = dict(zip(self.analysis.block, np.split(z, ends)[:-1], strict=True))
        found |= {name: system.residuals(NUMPY, phi, z) for name, system in self._embedded.items()}
        return {
            name: x.T.reshape(z.shape[1], *self.analysis.call.sites[name].shape)
            for name, x in found.items()
        }

    def rest(self) -> dict[str, Any]:
        """The model without the densities that read the block. It returns the sampled sites."""
        analysis = self.analysis
        counted = {*analysis.residuals, *analysis.likelihood.sites}
        sampled = set(self.sampled)
        values = run_without(
            analysis.call, {*analysis.block, *counted} - sampled, counted & sampled
        )
        return {name: values[name] for name in self.sampled}
