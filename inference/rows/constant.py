"""Read the rows of a model that has a closed form."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from ..model.call import Call
from ..model.families import Residuals
from ..model.noise import noise_groups
from ..model.structure import Analysis
from ..tracing.affinity import dependence
from ..tracing.interpreter import Interpreter
from .design import inputs
from .origin import shifted_form
from .rows import ONE_GROUP, RowBlock, Rows
from .whiten import SiteForms, whitened

_DATA = "\0data"  # a name that no site has
_TABLE_LIMIT = 200_000  # entries; a larger product would be no quicker than running the program


def finite(rows: Rows, call: Call) -> Rows:
    """The rows, or an error that says where a NaN or an infinity came from."""
    if not rows.is_finite():
        call.explain_nonfinite()
    return rows


class ConstantReader:
    """Reads the rows of some sites at unit noise. Its methods take the traced arguments.

    Rows are grouped by their unknown noise variance. With known noise, they are grouped by the
    last axis of the sites if there are several `outputs`.
    """

    def __init__(self, analysis: Analysis, names: Sequence[str], outputs: int = 1) -> None:
        self._analysis = analysis
        self._residuals = {
            name: analysis.residuals[name] for name in names if name in analysis.residuals
        }
        constants = [analysis.others[name][0] for name in names if name in analysis.others]
        self._program = analysis.program.only(
            [v for r in self._residuals.values() for v in r] + constants
        )
        self._size = sum(prod(analysis.shapes[name]) for name in analysis.block)
        self._reader = Interpreter(self._size)
        given = inputs(self._reader, analysis.shapes, analysis.block)
        self._groups = outputs
        if analysis.noise:
            given[analysis.noise.name] = np.ones(analysis.shapes[analysis.noise.name])
            self._groups = given[analysis.noise.name].size
        self._inputs = list(given.values())

    def __call__(self, *data: np.ndarray) -> Rows:
        sites, log_density = self.sites(*data)
        rows = self.whitened(sites)
        return rows._replace(log_norm=float(rows.log_norm + log_density)) if log_density else rows

    def sites(self, *data: np.ndarray) -> tuple[list[SiteForms], float]:
        """The Gaussian sites, and the log density of those that read no latent site."""
        out = iter(self._reader.run(self._program, [*self._inputs, *data]))
        noise, several = self._analysis.noise, self._groups > 1
        groups: Any = [np.arange(self._groups) if several else ONE_GROUP] * len(self._residuals)
        if noise and several:
            scales = self._program.only(rows.scale for rows in self._residuals.values())
            groups = noise_groups(scales, self._analysis.shapes, noise.name, noise.sign, *data)
        sites = []
        for name, group in zip(self._residuals, groups, strict=True):
            residual, *rest = [next(out) for _ in Residuals._fields]
            residuals = Residuals(self._reader.form(residual), *rest)
            sites.append(SiteForms(name, residuals, group, self._analysis.has_event[name]))
        return sites, sum(out)

    def whitened(self, sites: Sequence[SiteForms]) -> Rows:
        def around(origin: np.ndarray | None) -> Rows:
            shifted = sites if origin is None else [_shifted(site, origin) for site in sites]
            rows = whitened(shifted, self._size, self._groups, constant=True)
            return rows._replace(origin=origin)

        return around(None).redone_if_close(sum(map(_unmasked_rows, sites)), around)

    def tabulated(self, *data: np.ndarray) -> Callable[..., Rows] | None:
        """The same call as one small matrix product, if the rows are proved affine in the data."""
        names = [*self._analysis.shapes, *[_DATA] * len(data)]
        depends = dependence(self._program, names)
        residuals = {rows.residual for rows in self._residuals.values()}
        for variable, found in depends.items():
            if frozenset([_DATA]) in found.clashes or (
                _DATA in found.reads and variable not in residuals
            ):
                return None
        sizes, like = [x.size for x in data], self(*data)
        whole = all(x.dtype == np.float64 for x in data) and len(like.blocks) == 1
        if not (
            whole
            and type(like.matrices[0]) is np.ndarray
            and like.height == 1
            and sum(sizes) * like.matrices[0].size < _TABLE_LIMIT
        ):
            return None

        def rows(flat: np.ndarray) -> np.ndarray:
            parts = np.split(flat, np.cumsum(sizes)[:-1])
            return self(*(p.reshape(x.shape) for p, x in zip(parts, data, strict=True))).matrices[0]

        # A huge power of two for a step makes each difference exact.
        offset, step = rows(np.zeros(sum(sizes))), 2.0**200
        slopes = np.stack([(rows(step * unit) - offset) / step for unit in np.eye(sum(sizes))], -1)
        _, keys, group = like.blocks[0]

        def call(*data: np.ndarray) -> Rows:
            block = RowBlock(offset + slopes @ np.concatenate(data, axis=None), keys, group)
            return Rows((block,), like.log_norm, like.counts, like.height)

        return call


def _unmasked_rows(site: SiteForms) -> int:
    power = np.asarray(site.residuals.power)
    return site.residuals.residual.size * np.count_nonzero(power) // max(power.size, 1)


def _shifted(site: SiteForms, origin: np.ndarray) -> SiteForms:
    residual = shifted_form(site.residuals.residual, origin)
    return site._replace(residuals=site.residuals._replace(residual=residual))
