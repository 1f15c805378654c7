"""Conjugate linear regression, with default priors that follow the data's units."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import sparse

from .frames import as_array
from .sparse import SparseDesign

PRIOR_ROWS = 10_000  # the default priors take their units from this many leading rows
VAGUE = 1e5  # the default prior sd of an effect, in noise sds, where the rows outnumber the columns


class ReferenceVariance(dist.InverseGamma):
    """An inverse gamma whose density is multiplied by (variance / rate)^(spent / 2).

    A vague prior that is scaled by the noise makes each coefficient count as one more
    observation of zero noise. The factor takes that back for `spent` coefficients, so that the
    posterior has the n − p degrees of freedom of least squares.
    """

    pytree_aux_fields = ("spent",)

    def __init__(self, concentration: Any, rate: Any, spent: int) -> None:
        self.spent = spent
        super().__init__(concentration, rate)

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return super().log_prob(value) + self.spent / 2 * jnp.log(value / self.rate)

    def sample_with_intermediates(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        return self.sample(key, sample_shape), []


def linear_regression(
    X: Any,
    y: Any = None,
    *,
    prior_mean: Any = None,
    prior_scale: Any = None,
    prior_precision: Any = None,
    noise_scale: Any = None,
    intercept: bool = True,
) -> None:
    """y = X w + intercept + noise, with sites `w`, `intercept`, `y` and `noise_variance`.

    Args:
        X: shape (rows, columns), dense or sparse, or (rows,) for one column.
        y: shape (rows,), or (rows, outputs) for several outputs; None to predict.
        prior_mean: the prior mean of `w`; zero by default.
        prior_scale: its prior sd, as a number or one for each column; `np.inf` is flat.
        prior_precision: its positive definite prior precision matrix, instead of `prior_scale`.
        noise_scale: the noise sd, as a number or one for each row. If None, `noise_variance` is
            inferred for each output, and `prior_scale` and `prior_precision` count in noise sds.
        intercept: whether to add one. Its prior is vague, or flat if all of `w` is flat.
    """
    X, y = _numbers(X, "X"), None if y is None else _numbers(y, "y")
    X = X.reshape(-1, 1) if X.ndim == 1 else X
    if X.ndim != 2:
        raise ValueError(f"X has shape {X.shape}; wanted (rows, columns).")
    rows, columns = X.shape
    if y is not None and (y.ndim not in (1, 2) or len(y) != rows):
        raise ValueError(f"y has shape {y.shape}, but X has {rows} rows; wanted one entry a row.")
    if prior_scale is not None and prior_precision is not None:
        raise ValueError("Give prior_scale or prior_precision, not both.")
    outputs = () if y is None else y.shape[1:]

    def column(value: Any) -> Any:
        """One entry a coefficient, broadcast over the outputs."""
        return value.reshape(value.shape + (1,) * len(outputs)) if value.ndim == 1 else value

    x_mean, x_sd, _ = _moments(X)
    y_mean, y_sd, seen = _moments(
        np.zeros((0, 1)) if y is None else y.reshape(rows, *outputs or (1,))
    )
    y_mean, y_sd = y_mean.reshape(outputs), y_sd.reshape(outputs)
    seen += max(rows - PRIOR_ROWS, 0)
    spare = seen - columns - intercept
    tall = spare >= max(1, columns / 4) or seen < 3  # two rows show no units: await a stream
    default = prior_scale is None and prior_precision is None
    scale = None if prior_scale is None else _checked(prior_scale, "prior_scale", columns, outputs)
    flat = isinstance(scale, np.ndarray) and bool(np.isinf(scale).all())

    unit: Any  # of the priors' scales
    if noise_scale is None:
        vague = tall or not default
        spent = 0 if flat else intercept * vague + columns * (tall and default)
        # At 1, the posterior sds are the standard errors of least squares. With few rows to
        # spare that would make intervals too short, so it falls towards the reference prior's 0.
        shape = min(1.0, max(spare, 3) / 30) if vague else 1.0
        prior = ReferenceVariance(shape, (y_sd / VAGUE) ** 2 if vague else y_sd**2 / 10, spent)
        unit = noise = jnp.sqrt(numpyro.sample("noise_variance", prior.to_event(len(outputs))))
        width = VAGUE if vague else np.sqrt(10.0)
    else:
        noise = column(_checked(noise_scale, "noise_scale", rows, outputs))
        unit, typical = 1.0, noise[:PRIOR_ROWS].mean(0) if noise.ndim and rows else noise.sum()
        width = (y_sd + typical) * (1e3 if tall or not default else 1.0)

    mean = column(
        _checked(0.0 if prior_mean is None else prior_mean, "prior_mean", columns, outputs)
    )
    if prior_precision is not None:
        w = _correlated(mean, _precision(prior_precision, columns), unit, (columns, *outputs))
    else:
        scale = column(
            width / np.sqrt(max(columns, 1) ** (not tall)) / column(x_sd) if default else scale
        )
        w = _independent("w", mean, scale, unit, (columns, *outputs))
    loc = X @ w
    if intercept:  # centred on the mean row, so that no column's origin matters
        wide = np.asarray(np.inf if flat else 3.0) * width
        loc = loc + _independent("intercept", y_mean - x_mean @ w, wide, unit, outputs)
    with numpyro.plate("row", rows, dim=-1) if rows else nullcontext():
        numpyro.sample("y", dist.Normal(loc, noise).to_event(len(outputs)), obs=y)


def _independent(name: str, mean: Any, scale: Any, unit: Any, shape: tuple[int, ...]) -> Any:
    finite = np.isfinite(scale) if isinstance(scale, np.ndarray | float) else np.True_
    prior = dist.Normal(mean, (scale if finite.all() else np.where(finite, scale, 1.0)) * unit)
    prior = prior.expand(shape) if finite.all() else prior.expand(shape).mask(np.asarray(finite))
    return numpyro.sample(name, prior.to_event(len(shape)))


def _correlated(mean: Any, precision: Any, unit: Any, shape: tuple[int, ...]) -> Any:
    if len(shape) > 1:
        raise ValueError(
            "prior_precision takes one output. Fit each column of y by itself, or use prior_scale."
        )
    prior = dist.MultivariateNormal(
        jnp.broadcast_to(mean, shape), precision_matrix=precision / unit**2
    )
    return numpyro.sample("w", prior)


def _numbers(value: Any, name: str) -> Any:
    if isinstance(value, jax.core.Tracer):
        return value
    return (
        SparseDesign(value, dtype=np.float64)
        if sparse.issparse(value) and name == "X"
        else as_array(value, name)[0]
    )


def _checked(value: Any, name: str, size: int, outputs: tuple[int, ...]) -> Any:
    """A number, one for each of `size`, or with several outputs also a matrix."""
    value = _numbers(value, name)
    shapes = [(size,), *([(size, *outputs), (1, *outputs)] if outputs else [])]
    if value.shape not in [(), *shapes]:
        wanted = " or ".join(map(str, shapes))
        raise ValueError(f"{name} has shape {value.shape}; wanted a scalar or {wanted}.")
    if isinstance(value, np.ndarray) and name.endswith("scale") and not (value > 0).all():
        where = f" at position {np.argwhere(~(value > 0))[0, 0]}" if value.ndim else ""
        raise ValueError(f"{name} is not positive{where}; it is a standard deviation.")
    return value


def _precision(value: Any, size: int) -> Any:
    value = _numbers(value, "prior_precision")
    if value.shape in [(), (size,)]:
        value = value * np.eye(size)
    if value.shape != (size, size):
        raise ValueError(f"prior_precision has shape {value.shape}; wanted ({size}, {size}).")
    if isinstance(value, np.ndarray):
        try:
            root = np.linalg.cholesky(value)
            np.testing.assert_allclose(value, value.T, atol=1e-8 * root.max() ** 2)
        except (np.linalg.LinAlgError, AssertionError):
            raise ValueError(
                "prior_precision is not symmetric positive definite. For flat directions use "
                "np.inf in prior_scale; for a Laplacian use GraphNormal in a model of your own."
            ) from None
    return value


def _moments(data: Any) -> tuple[Any, Any, int]:
    """Each column's mean and a positive spread over the leading rows, and how many are complete."""
    head = data[:PRIOR_ROWS]
    count = max(head.shape[0], 1)
    if isinstance(head, jax.core.Tracer):
        mean, sd = jnp.nanmean(head, 0), jnp.nanstd(head, 0)
        return mean, jnp.where(sd > 0, sd, jnp.where(mean != 0, abs(mean), 1.0)), head.shape[0]
    with np.errstate(all="ignore"):
        mean = head.sum(0) / count
        if sparse.issparse(head):
            square = head.multiply(head).sum(0) / count
        else:
            square = np.einsum("ij,ij->j", head, head) / count
        variance, complete = square - mean**2, np.ones(head.shape[0], bool)
        for j in np.flatnonzero(~(variance > 1e-6 * square)):  # cancellation, gaps or a constant
            values = head[:, [j]].toarray()[:, 0] if sparse.issparse(head) else head[:, j]
            complete &= (finite := np.isfinite(values))
            values = values[finite] if finite.any() else np.zeros(1)
            mean[j], variance[j] = values.mean(), values.var() if np.ptp(values) else values[0] ** 2
            if not variance[j] and data.shape[0] > PRIOR_ROWS:  # it starts later, in small units
                variance[j] = min(1.0, abs(data[:, [j]]).max()) ** 2
    return mean, np.sqrt(np.where(variance > 0, variance, 1.0)), int(complete.sum())
