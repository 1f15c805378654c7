"""A posterior in closed form: Gaussian, or normal-inverse-gamma where the noise is unknown."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache, cached_property
from math import prod
from typing import Any, NamedTuple, Self, cast

import numpy as np
from scipy import sparse
from scipy.special import gammaln

from ppl_models.matrices import CHUNK

from ..errors import ImproperPosteriorError, NotConjugateError
from ..linalg.accurate import EPSILON, accurate_product
from ..linalg.base import Factor, SingularError
from ..linalg.choose import plan
from ..linalg.system import System
from ..model.call import Call
from ..model.replay import require_room
from ..model.structure import coordinate_name, improper
from ..model.traced_sites import read_values
from ..rows.design import Design, inputs
from ..rows.origin import rounding_shows
from ..rows.rows import Rows
from ..samplers.chains import Chains
from ..tracing import forms
from ..tracing.forms import Form
from ..tracing.interpreter import Interpreter
from ..tracing.program import Program
from .empirical import EmpiricalPrior, NoisePrior
from .sampled import FEWEST_DRAWS, Sampled

MONTE_CARLO_DRAWS = 20_000  # for deterministic sites that are not linear in the Gaussian ones
_DRAWN_VALUES = 5 * 10**7  # that such draws may hold: 400 MB
_EXACT = 1e-3  # nats; a smaller rounding error in the evidence is given as none


class Solved(NamedTuple):
    """The posterior's parameters."""

    origin: np.ndarray | None
    step: np.ndarray  # from there to the mean, and a final 1
    a: np.ndarray  # the posterior of each variance is InverseGamma(a, b); a is infinite if known
    b: np.ndarray
    log_evidence: float

    @property
    def point(self) -> np.ndarray:
        """The mean, and a final 1."""
        return self.step if self.origin is None else self.step + np.append(self.origin, 0.0)

    def residuals(self, rows: Any) -> np.ndarray:
        """Of rows [A b] at the mean, which `point` holds only to its last digit."""
        if self.origin is None:
            return (rows * self.step).sum(1)
        return accurate_product(rows, np.append(self.origin, 1.0)) + rows[:, :-1] @ self.step[:-1]

    @property
    def scale2(self) -> np.ndarray:
        """By group, the factor from unit-noise variances to squared Student-t scales."""
        return np.where(np.isinf(self.a), 1.0, self.b / self.a)

    @property
    def inflation(self) -> np.ndarray:
        """By group, the ratio of a Student-t's variance to its squared scale."""
        with np.errstate(divide="ignore"):
            return np.where(self.a > 1, 1 + 1 / (self.a - 1), np.inf)

    def std(self, scale2: np.ndarray, group: np.ndarray) -> np.ndarray:
        return np.sqrt(scale2 * np.where(scale2 > 0, self.inflation[group], 0))


@dataclass(frozen=True, eq=False)
class Conjugate:
    """The rows of a prior and of data, and the posterior that they make when first read."""

    call: Call
    shapes: Mapping[str, tuple[int, ...]]  # of the coordinates of each Gaussian site
    zero_sum: np.ndarray | None
    noise: NoisePrior | None
    prior: Rows
    data: Rows
    data_sites: tuple[str, ...]
    empirical: EmpiricalPrior | None = None  # with it, read `priors` and not `prior` or `noise`
    closed: bool = False  # to further rows, since its prior follows the data and cannot be redone
    prior_is_current: bool = True  # whether `prior` and `noise` were computed for these very data

    def __reduce__(self) -> tuple:
        return type(self), tuple(getattr(self, f.name) for f in fields(self))

    def with_data(self, data: Rows, call: Call) -> Self:
        fixed = (self.shapes, self.zero_sum, self.noise, self.prior)
        return type(self)(call, *fixed, data, self.data_sites, self.empirical, self.closed, False)

    @cached_property
    def empirical_priors(self) -> dict[str, Any]:
        """The parameters of a prior that follows the data."""
        return self.empirical.parameters(self.call, self.data) if self.empirical else {}

    @cached_property
    def priors(self) -> tuple[Rows, NoisePrior | None]:
        """The priors of the block and of the noise that go with these data."""
        if self.empirical is None or self.prior_is_current:
            return self.prior, self.noise
        return self.empirical.priors(self.call, self.empirical_priors)

    @property
    def latent(self) -> tuple[str, ...]:
        return self.call.named("latent")

    @property
    def deterministic(self) -> tuple[str, ...]:
        return self.call.named("deterministic")

    @property
    def chains(self) -> Chains | None:
        return None

    @property
    def log_evidence(self) -> float:
        return self.solved.log_evidence

    @property
    def log_evidence_error(self) -> float:
        """How far the evidence moves if each term of the data is changed in its last digit."""
        solved, counts = self.solved, self.data.counts
        terms = self.data.column_norms(self.size) * solved.point[:-1]
        lengths = np.bincount(self.group, (EPSILON * terms) ** 2, len(counts))
        squares = self.data.squares(solved.point)
        error = float(np.sqrt(np.sum(lengths * squares / np.maximum(counts, 1) / solved.scale2**2)))
        return error if error > _EXACT else 0.0

    @cached_property
    def size(self) -> int:
        return sum(map(prod, self.shapes.values()))

    @cached_property
    def group(self) -> np.ndarray:
        """The noise group of each coordinate."""
        found = np.zeros(self.size, int)
        if len(self.prior.counts) > 1:
            places = []
            for matrix, _, group in self.priors[0].blocks + self.data.blocks:
                rows, columns = matrix[:, :-1].nonzero()
                places.append((columns, np.broadcast_to(group, matrix.shape[0])[rows]))
            columns, groups = map(np.concatenate, zip(*places, strict=True))
            found[columns] = groups
            if (mixed := found[columns] != groups).any():
                raise NotConjugateError(
                    f"{coordinate_name(self.call, self.shapes, columns[mixed][0])} is shared by "
                    "rows with different noise variances. Use fit(), which samples them."
                )
        return found

    def system(self, origin: np.ndarray | None) -> System:
        """The rows of the prior and the data, with the coordinates counted from `origin`."""
        prior, data = (rows.around(origin).matrices for rows in (self.priors[0], self.data))
        blocks = [*prior, *data] or [np.zeros((0, self.size + 1))]
        return System(blocks, list(self.shapes.values()), self.zero_sum, len(prior))

    @cached_property
    def gaussian(self) -> Factor:
        """At unit noise. Its mean counts from the data's origin, so read `solved` for that."""
        return self._factor(self.data.origin)

    def _factor(self, origin: np.ndarray | None) -> Factor:
        try:
            return plan(self.system(origin)).factor()
        except SingularError as error:
            raise improper(self.call, self.shapes, error) from None

    def _least_squares(self) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
        """An origin, the step from it to the mean, and each group's sum of squares there."""
        (prior, noise), origin = self.priors, self.data.origin
        both, step = (prior, self.data.joined()), np.append(self.gaussian.mean, 1.0)

        def squares() -> Any:
            return sum(rows.around(origin)._replace(origin=None).squares(step) for rows in both)

        found, counts = squares(), np.maximum(prior.counts + self.data.counts, 1)
        sd = np.sqrt((2 * noise.b + found) / counts) if noise else np.ones(len(counts))
        terms = np.hypot(*(rows.column_norms(self.size) for rows in both)) * step[:-1]
        if rounding_shows(terms, sd[self.group]):
            origin = step[:-1] if origin is None else origin + step[:-1]
            step = np.append(self._factor(origin).mean, 1.0)
            found = squares()
        return origin, step, found

    @cached_property
    def solved(self) -> Solved:
        (prior, noise), gaussian = self.priors, self.gaussian
        both = (prior, self.data)
        origin, step, squares = self._least_squares()
        free = np.ones(self.size) if self.zero_sum is None else _free(self.zero_sum)
        log_evidence = sum(rows.log_norm for rows in both) - gaussian.log_det / 2
        log_evidence += free.sum() * np.log(2 * np.pi) / 2
        groups = len(prior.counts)
        if noise is None:
            log_evidence -= np.sum(squares) / 2
            known = np.full(groups, np.inf), np.ones(groups)
            return Solved(origin, step, *known, float(log_evidence))
        spare = prior.counts + self.data.counts - np.bincount(self.group, free, groups)
        a, b = noise.a + spare / 2, noise.b + squares / 2
        if not (a > 0).all():
            raise ImproperPosteriorError(
                f"the posterior is improper: {noise.name!r} needs {int(-2 * a.min()) + 1} more "
                "rows than the fit holds. Add rows, forget less, or give it a proper prior."
            )
        log_evidence += (noise.c + gammaln(a) - a * np.log(b)).sum()
        return Solved(origin, step, a, b, float(log_evidence))

    def log_joint(self, z: np.ndarray, variance: np.ndarray) -> float:
        """The log density of the data and the latent sites, at these coordinates and variances."""
        (prior, noise), point, logs = self.priors, np.append(z, 1.0), np.log(variance)
        total = sum(
            rows.log_norm - (rows.counts * logs + rows.squares(point) / variance).sum() / 2
            for rows in (prior, self.data)
        )
        if noise:  # the density of the site itself, which may be the precision
            total += (noise.c - (noise.a + noise.sign) * logs - noise.b / variance).sum()
        return float(total)

    def mean(self, site: str) -> np.ndarray:
        if self.noise and site == self.noise.name:
            a, b = self.solved.a, self.solved.b
            mean = b / a * self.solved.inflation if self.noise.sign > 0 else a / b
            return mean.reshape(self.noise.shape)
        form = self._form(site)
        return self._drawn.mean(site) if form is None else forms.value(form, self.solved.point)

    def std(self, site: str) -> np.ndarray:
        if self.noise and site == self.noise.name:
            dof = self.solved.a - (2 if self.noise.sign > 0 else 0)
            with np.errstate(divide="ignore"):
                return self.mean(site) / np.sqrt(np.maximum(dof, 0)).reshape(self.noise.shape)
        form = self._form(site)
        return self._drawn.std(site) if form is None else self.solved.std(*self._spread_of(site))

    def marginal(self, site: str) -> Any | None:
        from scipy import stats

        if self.noise and site == self.noise.name:
            a, b = (x.reshape(self.noise.shape) for x in (self.solved.a, self.solved.b))
            return (
                stats.invgamma(a, scale=b) if self.noise.sign > 0 else stats.gamma(a, scale=1 / b)
            )
        form = self._form(site)
        if form is None:
            return None
        scale2, group = self._spread_of(site)
        # A constant gets the least positive scale, which SciPy accepts.
        mean, scale = self.mean(site), np.maximum(np.sqrt(scale2), np.finfo(float).tiny)
        return (
            stats.t(2 * self.solved.a[group], mean, scale)
            if self.noise
            else stats.norm(mean, scale)
        )

    def spread(self, form: Form) -> tuple[np.ndarray, np.ndarray]:
        """The squared scale of each entry of a form, and its noise group."""
        design = Design(form, np.arange(self.size + 1))
        step = max(CHUNK // (self.size + 1), 1) if design.is_full else max(form.size, 1)
        parts = (slice(s, min(s + step, form.size)) for s in range(0, form.size, step))
        variance = [self.gaussian.variance(design.rows(part)[:, :-1]) for part in parts]
        group = self.groups_of(form)
        assert group is not None
        return np.concatenate([[], *variance]).reshape(form.shape) * self.solved.scale2[
            group
        ], group

    def groups_of(self, form: Form) -> np.ndarray | None:
        """The noise group of each entry, or None if one mixes several."""
        found = np.zeros(form.size, int)
        if len(self.prior.counts) > 1:
            rows, keys, _ = forms.entries(form)
            rows, groups = rows[keys < self.size], self.group[keys[keys < self.size]]
            found[rows] = groups
            if (found[rows] != groups).any():
                return None
        return found.reshape(form.shape)

    def cov(self, sites: Sequence[str], entries: np.ndarray | None = None) -> np.ndarray:
        sizes = [prod(self.call.sites[site].shape) for site in sites]
        chosen = np.arange(sum(sizes)) if entries is None else np.asarray(entries)
        require_room(
            len(chosen), len(chosen), "Use .std, or the covariance of some entries of .sample()."
        )
        noise = self.noise.name if self.noise else None
        if any(site != noise and self._form(site) is None for site in sites):
            return self._drawn.cov(sites, entries)
        keys, parts, own = np.arange(self.size + 1), [], []
        for site, size in zip(sites, sizes, strict=True):
            form = None if site == noise else self._form(site)
            parts.append(
                sparse.csr_array((size, len(keys))) if form is None else Design(form, keys).sparse
            )
            own.append(self.std(site).ravel() ** 2 if form is None else np.zeros(size))
        rows = sparse.vstack(parts, "csr")[chosen][:, :-1]
        sd = np.sqrt(self.solved.scale2 * self.solved.inflation)[self.group]
        if np.isinf(sd).any():
            return np.full((len(chosen),) * 2, np.inf)
        # The coefficients' mean does not depend on the noise, so the two are uncorrelated.
        found = self.gaussian.cov(rows @ sparse.diags_array(sd))
        found[np.diag_indices_from(found)] += np.concatenate(own)[chosen]
        return found

    def sample(self, n: int, seed: int) -> dict[str, np.ndarray]:
        return self.values_at(*self.sample_coordinates(n, seed))

    def sample_coordinates(self, n: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates and the noise variances, with one draw in each row."""
        require_room(n, self.size, "Ask for fewer draws.")
        rng, solved = np.random.default_rng(seed), self.solved
        draws, variance = self.gaussian.noise(rng, n), np.ones((n, 1))
        if self.noise:
            variance = solved.b / rng.gamma(solved.a, size=(n, len(solved.a)))
            draws *= np.sqrt(variance)[:, self.group if len(solved.a) > 1 else [0]]
        draws += solved.point[:-1]
        return draws, variance

    def draws(self, chains: int = 4, length: int = 1000, seed: int = 0) -> dict[str, np.ndarray]:
        drawn = self.sample(chains * length, seed)
        return {site: x.reshape(chains, length, *x.shape[1:]) for site, x in drawn.items()}

    def values_at(self, draws: np.ndarray, variance: np.ndarray) -> dict[str, np.ndarray]:
        """The latent sites, from coordinates and noise variances with one draw in each row."""
        n, found = len(draws), {}
        if self.noise:
            found[self.noise.name] = (variance**self.noise.sign).reshape(n, *self.noise.shape)
        start = 0
        for site, shape in self.shapes.items():
            values, start = draws[:, start : start + prod(shape)], start + prod(shape)
            if self.call.sites[site].coordinates is not None:
                matrix = Design(self.site_forms[site], np.arange(self.size + 1)).sparse
                values = (matrix[:, :-1] @ draws.T).T
                values += matrix[:, [-1]].toarray().T
            found[site] = values.reshape(n, *self.call.sites[site].shape)
        return {site: found[site] for site in self.latent}

    def as_draws(self, n: int) -> Sampled:
        """The same posterior as independent draws, for what has no closed form."""
        n = max(FEWEST_DRAWS, min(n, _DRAWN_VALUES // max(self.size, 1)))
        return Sampled(self.call, Chains({k: x[None] for k, x in self.sample(n, 0).items()}))

    def forms_of(
        self, program: Program, shapes: Mapping[str, tuple[int, ...]], *data: np.ndarray
    ) -> list[Form | None]:
        """A program's outputs as forms, with None for those that read more than the block."""
        reader = Interpreter(self.size)
        found = reader.run(program, [*inputs(reader, shapes, list(self.shapes)).values(), *data])
        return [None if value is None else reader.form(value) for value in found]

    @cached_property
    def _drawn(self) -> Sampled:
        return self.as_draws(MONTE_CARLO_DRAWS)

    @cached_property
    def site_forms(self) -> dict[str, Any]:
        """The forms of the sites that are not plain coordinates, or None if not linear."""
        names = [n for n in self.shapes if self.call.sites[n].coordinates is not None]
        names += self.deterministic
        program, shapes = read_values(
            self.call, self.shapes, lambda t: [t[n]["value"] for n in names]
        )
        return dict(zip(names, self.forms_of(program, shapes), strict=True))

    @cached_property
    def _spread_of(self) -> Callable[[str], tuple[np.ndarray, np.ndarray]]:
        return cache(lambda site: self.spread(cast("Form", self._form(site))))

    def _form(self, site: str) -> Form | None:
        if site in self.shapes and self.call.sites[site].coordinates is None:
            return inputs(Interpreter(self.size), self.shapes, list(self.shapes))[site]
        form = self.site_forms[site]
        return None if form is None or self.groups_of(form) is None else form


def _free(zero_sum: np.ndarray) -> np.ndarray:
    """One for each coordinate, but zero for the first of each constrained group."""
    free = np.ones(len(zero_sum))
    groups, first = np.unique(zero_sum, return_index=True)
    free[first[groups >= 0]] = 0
    return free
