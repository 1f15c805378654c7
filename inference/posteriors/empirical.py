"""The prior of a closed form whose model takes it from all the rows."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from ppl_models.empirical import Rule
from ppl_models.matrices import to_dense

from ..model.call import Call
from ..model.structure import Analysis, read
from ..rows.constant import ConstantReader
from ..rows.rows import Rows, stacked

_DENSE_ENTRIES = 10**7  # up to which the rows of several outputs are parted as a dense array


class NoisePrior(NamedTuple):
    """Each variance v has the density exp(c − (a + 1) log v − b / v)."""

    name: str
    shape: tuple[int, ...]
    sign: float  # the site is the variance to this power
    a: np.ndarray
    b: np.ndarray
    c: np.ndarray


def read_priors(
    analysis: Analysis, sites: Sequence[str], outputs: int
) -> tuple[Rows, NoisePrior | None]:
    """The rows of the prior's sites, and the prior of the noise."""
    prior = ConstantReader(analysis, sites, outputs)().around(None)
    if analysis.noise is None:
        return prior, None
    name, sign, variables = analysis.noise
    values = analysis.program.only(variables)(*[np.zeros(())] * len(analysis.shapes))
    return prior, NoisePrior(name, analysis.shapes[name], sign, *(v.ravel() for v in values))


class EmpiricalPrior:
    """Gives the prior that goes with the data so far. All the posteriors of a stream share one."""

    def __init__(self, sites: Sequence[str], analysis: Analysis | None = None) -> None:
        self.sites = sites
        self._analysis = analysis and analysis.of_priors(sites)
        self._last_parameters: tuple[Rows, dict[str, Any]] | None = None
        self._last: tuple[list[np.ndarray], tuple[Rows, NoisePrior | None]] | None = None

    def __reduce__(self) -> tuple:
        return EmpiricalPrior, (self.sites,)

    def parameters(self, call: Call, data: Rows) -> dict[str, Any]:
        """What the model would compute if it were given all the rows."""
        last = self._last_parameters
        if last is None or last[0] is not data:
            ((name, (_, rule)),) = self._read(call).empirical.items()
            last = self._last_parameters = data, {name: rule(_by_output(data.around(None), rule))}
        return last[1]

    def priors(self, call: Call, parameters: dict[str, Any]) -> tuple[Rows, NoisePrior | None]:
        leaves, last = jax.tree.leaves(parameters), self._last
        if last is None or not all(map(np.array_equal, leaves, last[0], strict=True)):
            analysis = self._read(call)
            ((_, rule),) = analysis.empirical.values()
            last = leaves, read_priors(analysis.with_priors(parameters), self.sites, rule.outputs)
            self._last = last
        return last[1]

    def _read(self, call: Call) -> Analysis:
        self._analysis = self._analysis or read(call).of_priors(self.sites)
        return self._analysis


def _by_output(data: Rows, rule: Rule) -> Iterator[tuple[Any, float]]:
    """Each output's rows over its own coordinates, which are every `rule.outputs`th one."""
    width = sum(np.prod(shape, dtype=int) for shape in rule.shapes) // rule.outputs + 1
    matrices = data.matrices or [np.zeros((0, width))]
    if rule.outputs == 1 or not data.blocks:
        dense = all(type(matrix) is np.ndarray for matrix in matrices)
        rows = matrices[0]
        if len(matrices) > 1:
            rows = np.vstack(matrices) if dense else stacked(data.blocks).matrix
        yield from ((rows, count) for count in data.counts)
        return
    whole, _, group = stacked(data.blocks)
    whole.eliminate_zeros()
    parts = (whole.data, whole.indices // rule.outputs, whole.indptr)
    rows = sparse.csr_array(parts, (len(group), width))[np.argsort(group, kind="stable")]
    rows = to_dense(rows) if len(group) * width <= _DENSE_ENTRIES else rows
    ends = np.cumsum([0, *np.bincount(group, minlength=rule.outputs)])
    for start, end, count in zip(ends[:-1], ends[1:], data.counts, strict=True):
        yield rows[start:end], count
