"""A model with its Gaussian block integrated out, as a function of the remaining sites."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.primitives import Messenger

from ..linalg import marginal
from ..linalg.arrays import NUMPY, Arrays, summing
from ..linalg.base import SingularError
from ..linalg.marginal import Engine, System
from ..model.families import Residuals
from ..model.scans import ReadOrder
from ..model.structure import Analysis, improper, zero_sum_groups
from ..tracing import forms
from ..tracing.interpreter import Interpreter
from ..tracing.program import Program
from .design import RowBlock, inputs, row_power, stacked, whiten


class Terms(NamedTuple):
    """The log density log_norm + linear · φ − logs · log φ − ½‖rows / φ[group]‖².

    `linear` and `logs` are pairs of arrays: the numbers of coefficients, and their weights.
    """

    piece: RowBlock
    log_norm: float
    linear: tuple[np.ndarray, np.ndarray]
    logs: tuple[np.ndarray, np.ndarray]

    def merged(self, *others: Terms) -> Terms:
        pieces, norms, *sums = zip(self, *others, strict=True)
        linear, logs = (_added(pairs) for pairs in sums)
        return Terms(stacked(pieces), sum(norms), linear, logs)


def _added(pairs: Any) -> tuple[np.ndarray, np.ndarray]:
    numbers, weights = map(np.concatenate, zip(*pairs, strict=True))
    distinct, place = np.unique(numbers[weights != 0], return_inverse=True)
    return distinct, np.bincount(place, weights[weights != 0], len(distinct))


class Sites:
    """The Gaussian sites of a reading, in terms of coefficients that the other sites set."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis = analysis.with_priors(analysis.call.empirical_priors)
        self.sampled = tuple(name for name in analysis.shapes if name not in analysis.block)
        self.size = sum(prod(analysis.shapes[name]) for name in analysis.block)
        self._reader = reader = Interpreter(self.size)
        self.monomials = reader.monomials
        given = inputs(reader, analysis.shapes, analysis.block)
        given |= {name: reader.sampled_input(analysis.shapes[name]) for name in self.sampled}
        wanted = [v for rows in analysis.rows.values() for v in rows] + [
            *analysis.embedded.values()
        ]
        out = iter(reader.run(analysis.program.only(wanted), list(given.values())))
        self.terms = {
            name: self._site(name, Residuals(*[next(out) for _ in rows]))
            for name, rows in analysis.rows.items()
        }
        self.embedded = {name: reader.form(next(out)) for name in analysis.embedded}

    def _site(self, name: str, rows: Residuals) -> Terms:
        reader, has_event = self._reader, self.analysis.call.sites[name].event_dim > 0
        residual, scale = reader.form(rows.residual), reader.single(rows.scale)
        group, power = self.monomials.split(scale.keys)[0], row_power(rows, has_event)
        site = whiten(name, residual, scale.values, float(rows.share), power, np.asarray(group))
        linear = np.zeros(0, int), np.zeros(0)
        if type(rows.extra) is not np.ndarray or rows.extra.any():
            batch = residual.shape[: len(residual.shape) - has_event]
            at, keys, values = forms.entries(forms.broadcast(reader.form(rows.extra), batch))
            weights = forms.spread(np.asarray(rows.power, float), batch)[at]
            linear = self.monomials.split(keys)[0], np.where(weights > 0, values * weights, 0.0)
        return Terms(site.piece, site.log_norm, linear, (site.groups, site.counts))

    def coefficients(self, wanted: np.ndarray) -> Any:
        """The JAX function from the sampled sites' values to these coefficients."""
        variables, evaluate = self.monomials.evaluator(wanted)
        tape: Program = self._reader.tape.only(variables)

        def phi(values: Mapping[str, Any]) -> Any:
            return evaluate(jnp, tape.traced(*(jnp.asarray(values[name]) for name in self.sampled)))

        return phi


class Collapsed:
    """The marginal density of the sampled sites, and the block given them."""

    def __init__(self, sites: Sites, terms: Terms | None = None) -> None:
        self.analysis, self.sampled, self.size = sites.analysis, sites.sampled, sites.size
        if not sites.terms:
            shapes = {name: self.analysis.shapes[name] for name in self.analysis.block}
            raise improper(self.analysis.call, shapes, SingularError(np.ones(self.size)))
        first, *rest = sites.terms.values()
        self._terms = terms = first.merged(*rest) if terms is None else terms
        if not np.isfinite(terms.piece.matrix.data.sum() + terms.log_norm):
            self.analysis.call.explain_nonfinite()
        self._monomials, self._zero_sum = sites.monomials, zero_sum_groups(self.analysis)

        # Rows are compressed while each still has one scale, and only then divided by it.
        rows, width = terms.piece.matrix.shape
        small = min(rows, width * len(terms.logs[0])) * self.size**2 < 3e4
        matrix, keys = self._divided(terms.piece.shortened(0.0 if small else 0.25))
        values = {
            name: forms.gathered(f.size, *forms.entries(f)) for name, f in sites.embedded.items()
        }
        used = [
            self._monomials.split(k.ravel())[0] for k in (keys, *(v.keys for v in values.values()))
        ]
        self._wanted = np.unique(np.concatenate([[0], *used, terms.linear[0], terms.logs[0]]))
        self.coefficients = sites.coefficients(self._wanted)
        self._system = self._as_system(matrix, keys)
        self._embedded = {name: self._as_system(*block) for name, block in values.items()}
        self._shapes = [self.analysis.shapes[name] for name in self.analysis.block]
        self.engine: Engine = marginal.fastest(self._system, self._shapes, self._zero_sum)

    def _divided(self, piece: RowBlock) -> tuple[Any, np.ndarray]:
        entries = piece.matrix.tocoo()
        keys = self._monomials.combine(piece.keys[entries.col], piece.group[entries.row], -1)
        return forms.gathered(piece.matrix.shape[0], entries.row, keys, entries.data)

    def _as_system(self, matrix: Any, keys: np.ndarray) -> System:
        coefficient, coordinate = self._monomials.split(keys.ravel())
        return System(matrix, np.searchsorted(self._wanted, coefficient), coordinate, self.size)

    def settle(self, phi: np.ndarray) -> None:
        """At a typical φ, refuse an improper block, and give up speed where digits would go."""
        if not np.isfinite(phi).all() or self._zero_sum is not None:
            return
        with np.errstate(all="ignore"):
            delicate = self.engine.least_pivot(phi) < 1e-9
        if self.analysis.structure.flat_sites and (
            delicate or isinstance(self.engine, marginal.ByQR)
        ):
            try:
                marginal.require_proper(self._system, phi)
            except SingularError as error:
                raise improper(
                    self.analysis.call,
                    dict(zip(self.analysis.block, self._shapes, strict=True)),
                    error,
                ) from None
        if delicate and self.size <= marginal.TAIL_LIMIT:
            self.engine = marginal.ByQR(
                self._as_system(*self._divided(self._terms.piece.shortened()))
            )

    @cached_property
    def _normaliser(self) -> tuple[float, Any, np.ndarray, Any]:
        constraints = 0 if self._zero_sum is None else self._zero_sum.max() + 1
        constant = self._terms.log_norm + (self.size - constraints) * np.log(2 * np.pi) / 2
        (numbers, weights), (logged, counts) = self._terms.linear, self._terms.logs
        place = np.searchsorted(self._wanted, numbers)
        linear = summing(np.zeros_like(place), place, weights, (1, len(self._wanted)))
        return constant, linear, np.searchsorted(self._wanted, logged), counts

    def log_density(
        self, on: Arrays, phi: Any, rng: np.random.Generator | None = None
    ) -> tuple[Any, Any]:
        """Of the Gaussian sites, at each column of φ; with `rng`, also a draw of the block."""
        constant, linear, logged, counts = self._normaliser
        energy, draws = self.engine(on, phi, rng)
        logs = (counts[:, None] * on.xp.log(phi[logged])).sum(0)
        return constant + on.product(linear, phi)[0] - logs - energy / 2, draws

    def log_joint(self, phi: np.ndarray, z: np.ndarray) -> float:
        """The density of the Gaussian sites at one φ, and the block at z of shape (size, 1)."""
        _, linear, logged, counts = self._normaliser
        squares = (self._system.residuals(NUMPY, phi[:, None], z) ** 2).sum()
        return self._terms.log_norm + (linear @ phi)[0] - counts @ np.log(phi[logged]) - squares / 2

    def block(self, phi: np.ndarray, z: np.ndarray) -> dict[str, np.ndarray]:
        """The block's sites, of shape (batch, ...), from coordinates of shape (size, batch)."""
        ends = np.cumsum([prod(shape) for shape in self._shapes])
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
        hidden |= analysis.rows.keys() - set(self.sampled)
        zeros = {name: jnp.zeros(analysis.call.sites[name].shape) for name in analysis.block}
        hide, order = _Hide(hidden, analysis.rows.keys() & set(self.sampled)), ReadOrder()
        with hide, handlers.trace() as trace, order:
            handlers.substitute(analysis.call.run, zeros)()
        return order.restore({name: trace[name]["value"] for name in self.sampled})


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
