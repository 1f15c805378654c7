"""Linear regression, which is least squares unless it is given a prior or too few rows."""

from contextlib import nullcontext
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from scipy import sparse

from .declarations import self_contained
from .default_prior import DefaultPrior, summary_rows, whitened_rows
from .empirical import computed, empirical_prior
from .frames import as_array
from .sparse import SparseDesign

_ASYMMETRY = 1e-8  # of a precision's largest entry: as much as inverting a covariance may leave


class ReferenceVariance(dist.Distribution):
    """The unnormalised density v^(−concentration − 1) exp(−rate / v) of a variance."""

    arg_constraints: ClassVar = {"concentration": constraints.real, "rate": constraints.real}
    support = constraints.positive

    def __init__(self, concentration: Any, rate: Any, *, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = concentration, rate
        super().__init__(jnp.shape(rate), validate_args=validate_args)

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return -(self.concentration + 1) * jnp.log(value) - self.rate / value

    def why_not_conjugate(self) -> str:
        """What `exact` says if this site gets no closed form. See `DeclaredVariancePrior`."""
        return (
            "the noise is unknown, and does not scale all the other sites alike. Give "
            "linear_regression a noise_scale, or its prior as relative_prior_scale or "
            "relative_prior_precision"
        )

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        """A value at which to start a sampler. It is no draw, since the density is improper."""
        return jnp.exp(jax.random.normal(key, sample_shape + self.batch_shape))


@self_contained
def linear_regression(
    X: Any,
    y: Any = None,
    *,
    prior_mean: Any = None,
    prior_scale: Any = None,
    prior_precision: Any = None,
    relative_prior_scale: Any = None,
    relative_prior_precision: Any = None,
    noise_scale: Any = None,
    intercept: bool = True,
) -> None:
    """y = X w + intercept + noise, with sites `w`, `intercept`, `y` and `noise_variance`.

    Args:
        X: shape (rows, columns), dense or sparse, or (rows,) for one column.
        y: shape (rows,), or (rows, outputs) for several outputs; None to predict.
        prior_mean: the prior mean of `w`; zero by default.
        prior_scale: its prior sd in the data's units, as a number or one for each column.
            `np.inf` is flat.
        prior_precision: its positive definite prior precision matrix, in the data's units.
        relative_prior_scale: the prior sd in noise sds, which keeps unknown noise conjugate.
        relative_prior_precision: the prior precision matrix, likewise.
        noise_scale: the noise sd, as a number or one for each row. If None, `noise_variance` is
            inferred for each output.
        intercept: whether to add one. Its prior is flat or vague.
    """
    X, y = _numbers(X, "X"), None if y is None else _numbers(y, "y")
    X = X.reshape(-1, 1) if X.ndim == 1 else X
    if X.ndim != 2:
        raise ValueError(f"X has shape {X.shape}; wanted (rows, columns).")
    rows, columns = X.shape
    if y is not None and (y.ndim not in (1, 2) or len(y) != rows):
        raise ValueError(f"y has shape {y.shape}, but X has {rows} rows; wanted one entry a row.")
    outputs = () if y is None else y.shape[1:]
    shape, known_noise = (columns, *outputs), noise_scale is not None

    def checked(value: Any, name: str, size: int) -> Any:
        """One entry a coefficient or a row, broadcast over the outputs."""
        value = _checked(value, name, size, outputs)
        return value.reshape(value.shape + (1,) * len(outputs)) if value.ndim == 1 else value

    keyword, given = _only_one(
        prior_scale=prior_scale,
        prior_precision=prior_precision,
        relative_prior_scale=relative_prior_scale,
        relative_prior_precision=relative_prior_precision,
    )
    relative, correlated = keyword.startswith("relative"), keyword.endswith("precision")
    if keyword:
        given = (
            _precision(given, keyword, shape) if correlated else checked(given, keyword, columns)
        )
    flat = isinstance(given, np.ndarray) and bool(np.isinf(given).all())
    mean = checked(0.0 if prior_mean is None else prior_mean, "prior_mean", columns)
    noise = checked(noise_scale, "noise_scale", rows) if known_noise else 1.0
    if relative and np.ndim(noise):
        raise ValueError(
            f"{keyword} counts in noise sds, and noise_scale has one for each row. Give the prior "
            f"in the data's units, as {keyword.removeprefix('relative_')}."
        )

    conjugate = known_noise or relative or flat or not keyword
    kind = "none" if not keyword else "flat" if flat else "conjugate" if conjugate else "absolute"
    rule = DefaultPrior(linear_regression, columns, outputs, bool(intercept), known_noise, kind)
    if not conjugate:
        summary = partial(summary_rows, bool(intercept))
        default = computed(rule, summary, X, y) if rows <= columns else rule.stand_in()
    elif known_noise and (flat or (keyword and not intercept)):  # no default is left to set
        default = rule.stand_in()
    else:
        whitened = partial(whitened_rows, bool(intercept))
        default = empirical_prior("default_prior", rule, whitened, X, y, noise)

    if not known_noise:
        prior = ReferenceVariance(default.concentration, default.rate, validate_args=False)
        noise = jnp.sqrt(numpyro.sample("noise_variance", prior.to_event(len(outputs))))
    unit = noise if conjugate and not known_noise else 1.0  # of the default scales
    if correlated:
        precision = given / noise**2 if relative else given
        prior = dist.MultivariateNormal(jnp.broadcast_to(mean, shape), precision_matrix=precision)
        w = numpyro.sample("w", prior)
    else:
        scale = given if keyword else default.scale
        w = _independent("w", mean, scale, noise if relative else unit, shape)
    loc = X @ w
    if intercept:  # centred on the mean row, so that no column's origin matters
        centre = default.y_mean - (default.x_mean * w).sum(0)
        loc = loc + _independent("intercept", centre, default.intercept_scale, unit, outputs)
    with numpyro.plate("row", rows, dim=-1) if rows else nullcontext():
        numpyro.sample("y", dist.Normal(loc, noise).to_event(len(outputs)), obs=y)


def _only_one(**priors: Any) -> tuple[str, Any]:
    """The keyword and the value of the prior that was given, or an empty name and None."""
    given = [(name, value) for name, value in priors.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"Give {given[0][0]} or {given[1][0]}, not both.")
    return given[0] if given else ("", None)


def _independent(name: str, mean: Any, scale: Any, unit: Any, shape: tuple[int, ...]) -> Any:
    """A normal site, which is flat wherever the scale is infinite."""
    xp: Any = jnp if isinstance(scale, jax.core.Tracer) else np
    finite = xp.asarray(scale < np.inf)
    if xp is np and finite.all():
        prior = dist.Normal(mean, scale * unit).expand(shape)
    else:
        prior = dist.Normal(mean, xp.where(finite, scale, 1.0) * unit).expand(shape).mask(finite)
    return numpyro.sample(name, prior.to_event(len(shape)))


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


def _precision(value: Any, name: str, shape: tuple[int, ...]) -> Any:
    if len(shape) > 1:
        raise ValueError(
            f"{name} takes one output. Fit each column of y by itself, or use "
            f"{name.replace('precision', 'scale')}."
        )
    value, size = _numbers(value, name), shape[0]
    if value.shape in [(), (size,)]:
        value = value * np.eye(size)
    if value.shape != (size, size):
        raise ValueError(f"{name} has shape {value.shape}; wanted ({size}, {size}).")
    if isinstance(value, np.ndarray):
        try:
            root = np.linalg.cholesky(value)
            np.testing.assert_allclose(value, value.T, atol=_ASYMMETRY * root.max() ** 2)
        except np.linalg.LinAlgError, AssertionError:
            raise ValueError(
                f"{name} is not symmetric positive definite. For flat directions use "
                "np.inf in prior_scale; for a Laplacian use GraphNormal in a model of your own."
            ) from None
    return value
