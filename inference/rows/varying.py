"""Read the rows of a model whose sampled sites set their scales and other coefficients."""

from collections.abc import Callable, Iterable, Mapping
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..model.families import Residuals
from ..model.structure import Analysis
from ..tracing import forms, walks
from ..tracing.interpreter import Interpreter
from ..tracing.monomials import VALUES
from .design import inputs
from .rows import RowBlock, Rows, stacked
from .whiten import SiteForms, whitened


class VaryingReader:
    """Reads the Gaussian sites as rows over monomials, and gives the coefficients in those."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis = analysis.with_priors(analysis.call.empirical_priors)
        self.sampled = tuple(name for name in analysis.shapes if name not in analysis.block)
        self.size = sum(prod(analysis.shapes[name]) for name in analysis.block)
        self._reader = reader = Interpreter(self.size)
        self.monomials = reader.monomials
        given = inputs(reader, analysis.shapes, analysis.block)
        given |= {name: reader.sampled_input(analysis.shapes[name]) for name in self.sampled}
        wanted = [v for rows in analysis.residuals.values() for v in rows]
        predictors = analysis.likelihood.predictors
        program = analysis.program.only([*wanted, *analysis.embedded.values(), *predictors])
        steps = {}
        for name, variable in zip(analysis.shapes, program.inputs, strict=True):
            plain = name in analysis.block and name not in analysis.embedded
            if plain and (axis := walks.summed_axis(program, variable)) is not None:
                given[name] = steps[name] = walks.differences(given[name], axis)
        out = iter(reader.run(program, list(given.values())))
        self.sites = {
            name: self._site(name, Residuals(*[next(out) for _ in rows]))
            for name, rows in analysis.residuals.items()
        }
        self.embedded = {name: reader.form(next(out)) for name in analysis.embedded} | steps
        self.predictors = forms.joined([reader.form(x) for x in out] or [reader.form(np.zeros(0))])
        self._count = self.monomials.count  # later products of coefficients are in no site

    def rows(self, names: Iterable[str]) -> Rows:
        sites = (self.sites[name] for name in names)
        return whitened(sites, self.size, self._count, constant=False)

    def coefficients(self, wanted: np.ndarray) -> Callable[[Mapping[str, Any]], Any]:
        """The JAX function from the sampled sites' values to these coefficients."""
        variables, evaluate = self.monomials.evaluator(wanted)
        tape = self._reader.tape.only(variables)

        def phi(values: Mapping[str, Any]) -> Any:
            given = (jnp.asarray(values[name]) for name in self.sampled)
            return evaluate(VALUES, tape.traced(*given))

        return phi

    def numbering(self) -> dict[bytes, int]:
        """A coefficient's number for each expression that occurs, for `renumbered`."""
        return {name: n for n, name in enumerate(self._expressions(np.arange(self._count)))}

    def renumbered(self, rows: Rows, numbering: Mapping[bytes, int]) -> Rows | None:
        """Own rows with another reader's numbers for the coefficients; None if it lacks one."""
        matrix, keys, group = stacked(rows.blocks)
        coefficient, coordinate = self.monomials.split(keys)
        weighted = np.flatnonzero((rows.counts != 0) | (rows.linear != 0))
        used = np.unique(np.concatenate([coefficient, group, weighted]))
        theirs = np.zeros(self._count, int)
        theirs[used] = [numbering.get(expression, -1) for expression in self._expressions(used)]
        if (theirs < 0).any():
            return None
        entries, keys = matrix.tocoo(), theirs[coefficient] * (self.size + 1) + coordinate
        matrix, keys = forms.gathered(matrix.shape[0], entries.row, keys[entries.col], entries.data)
        length = max(numbering.values()) + 1  # of equal expressions, the last gives the number
        counts, linear = (np.bincount(theirs, x, length) for x in (rows.counts, rows.linear))
        block = RowBlock(matrix, keys[:, 0], theirs[group])
        return Rows((block,), rows.log_norm, counts, rows.height, linear)

    def _expressions(self, numbers: np.ndarray) -> list[bytes]:
        shapes = [self.analysis.shapes[name] for name in self.sampled]
        return self.monomials.expressions(numbers, self._reader.tape, shapes)

    def _site(self, name: str, rows: Residuals) -> SiteForms:
        reader, scale = self._reader, self._reader.single(rows.scale)
        extra = rows.extra if isinstance(rows.extra, np.ndarray) else reader.form(rows.extra)
        forms_of = rows._replace(
            residual=reader.form(rows.residual), scale=scale.values, extra=extra
        )
        group = np.asarray(self.monomials.split(scale.keys)[0])
        return SiteForms(name, forms_of, group, self.analysis.has_event[name])
