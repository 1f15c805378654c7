"""Observe rows of readings, gaps and all, under a Gaussian that is given by its precision."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

MAX_SWEPT = 60  # rows of a matrix, beyond which sweeping is many times slower than LAPACK


def observe_rows(values: np.ndarray, prior: PrecisionNormal, pooled: bool = False) -> None:
    """The site `signals`: rows from `prior`, with the missing readings integrated out.

    p(seen) = p(seen, gaps) / p(gaps | seen), at any gaps; their conditional mean is the simplest.
    If `pooled`, the complete rows are instead one factor, whose cost is that of a single row.
    """
    if pooled and (complete := ~np.isnan(values).any(axis=1)).any():
        centre = values[complete].mean(axis=0)
        deviations, values = values[complete] - centre, values[~complete]
        misfit = jnp.sum(prior.precision * (deviations.T @ deviations))
        numpyro.factor("complete_rows", len(deviations) * prior.log_prob(centre) - misfit / 2)
        if not len(values):
            return
    filled: Any = values
    missing = np.isnan(values)
    rows = np.flatnonzero(missing.any(axis=1))
    if len(rows):
        mean, precision = prior.mean, prior.precision
        columns = np.argsort(~missing[rows], axis=1)[:, : missing.sum(axis=1).max()]
        real = missing[rows[:, None], columns]  # the rest pads every row to the same count
        block = precision[columns[:, :, None], columns[:, None, :]]
        block = jnp.where(real[:, :, None] & real[:, None, :], block, np.eye(real.shape[1]))
        known = jnp.where(missing, 0, np.nan_to_num(values) - mean)
        pull = real * jnp.take_along_axis(known[rows] @ precision, columns, axis=1)
        covariance, log_det = inverse_and_log_det(block)
        filled = mean + known.at[rows[:, None], columns].add(-(covariance * pull[:, None]).sum(2))
        numpyro.factor("gaps", (real.sum() * np.log(2 * np.pi) - log_det.sum()) / 2)
    with numpyro.plate("row", len(values)):
        numpyro.sample("signals", prior, obs=filled)


@jax.custom_jvp
def inverse_and_log_det(matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The inverses and log determinants of positive definite matrices.

    Small ones are swept, because LAPACK's threads fight those of parallel chains, and its batched
    calls can deadlock them.
    """
    if matrices.ndim == 2 and len(matrices) > MAX_SWEPT:
        root = jnp.linalg.cholesky(matrices)
        inverse = jax.scipy.linalg.solve_triangular(root, jnp.eye(len(root)), lower=True)
        return inverse.T @ inverse, 2 * jnp.log(root.diagonal()).sum()

    def sweep(swept: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        here, pivot = jnp.arange(swept.shape[-1]) == index, swept[..., index, index]
        row = jnp.where(here, -1, swept[..., index, :])
        update = row[..., :, None] * (row / pivot[..., None])[..., None, :]
        return jnp.where(here | here[:, None], 0, swept) - update, pivot

    swept, pivots = jax.lax.scan(sweep, matrices, jnp.arange(matrices.shape[-1]))
    return -swept, jnp.log(pivots).sum(axis=0)


@inverse_and_log_det.defjvp
def _inverse_and_log_det_jvp(primals: Any, tangents: Any) -> Any:
    """Both derivatives are products with the inverse, so no factorisation is differentiated."""
    (inverse, log_det), (change,) = inverse_and_log_det(*primals), tangents
    return (inverse, log_det), (-inverse @ change @ inverse, (inverse * change).sum((-2, -1)))


class PrecisionNormal(dist.Distribution):
    """A multivariate normal whose precision and its log determinant are already known."""

    support = dist.constraints.real_vector
    pytree_data_fields = ("loc", "precision", "log_det")

    def __init__(self, loc: jax.Array, precision: jax.Array, log_det: jax.Array) -> None:
        self.loc, self.precision, self.log_det = loc, precision, log_det
        super().__init__((), loc.shape)

    @property
    def mean(self) -> jax.Array:
        return self.loc

    @property
    def variance(self) -> jax.Array:
        return inverse_and_log_det(self.precision)[0].diagonal()

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        centred = value - self.loc
        square = jnp.sum(centred @ self.precision * centred, axis=-1)
        return (self.log_det - square - len(self.loc) * np.log(2 * np.pi)) / 2

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        covariance = inverse_and_log_det(self.precision)[0]
        return jax.random.multivariate_normal(key, self.loc, covariance, sample_shape)
