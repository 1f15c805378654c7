"""A NumPyro model of the sampled sites alone, for gradient-based methods."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from ..linalg.arrays import JAX
from ..linalg.choose import TAIL_LIMIT
from ..rows.collapsed import Collapsed


def marginal_model(collapsed: Collapsed) -> None:
    """The remaining sites, and a factor for all the Gaussian ones."""
    if not collapsed.plan.differentiable:
        raise ValueError(
            f"the Gaussian block has more than {TAIL_LIMIT:,} densely coupled coordinates, or a "
            "large graph, and the gradient of its integral stops there. Use fit() or plain NUTS."
        )

    def density(values: Mapping[str, Any]) -> Any:
        return collapsed.log_density(JAX, collapsed.coefficients(values)[:, None])[0][0]

    numpyro.factor("_marginal", _in_float64(density)(collapsed.rest()))


def _in_float64(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A scalar function and its gradient, computed in float64 inside a program of any precision."""
    if jnp.result_type(float) == np.float64:
        return function

    def forward(values: Any) -> Any:
        with jax.enable_x64(True):
            wide = jax.tree.map(lambda x: jnp.asarray(x, np.float64), values)
            found = both(wide)
            return jax.tree.map(lambda x: x.astype(np.float32), found)

    both = jax.jit(jax.value_and_grad(function))
    narrow = jax.custom_vjp(lambda values: forward(values)[0])
    narrow.defvjp(forward, lambda gradient, g: (jax.tree.map(lambda x: x * g, gradient),))
    return narrow
