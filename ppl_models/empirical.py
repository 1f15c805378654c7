"""A prior that takes its units from all the rows, however they reach the backend.

A model asks for such a prior with `empirical_prior`. Under stock NumPyro it is computed from the
model's own arguments. A backend that streams or partitions the rows computes it from their
compressed form instead, and so gets the same prior.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

import jax
import numpy as np
from numpyro.primitives import apply_stack

MESSAGE = "empirical_prior"  # the type of the site, which stock handlers pass over

# For each output, a matrix and the number of observations behind it. The matrix has the Gram
# matrix of the whitened residuals, with a column for each coefficient and one for the constant.
OutputRows = Iterable[tuple[Any, float]]


class Rule(Protocol):
    """How a model gets the parameters of its prior, a pytree of arrays, from its rows."""

    @property
    def model(self) -> Callable[..., Any]:
        """The function that asks. If it is the whole model, nothing else can alter its rows."""

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the Gaussian latent sites. With several outputs, those come last."""

    @property
    def outputs(self) -> int: ...

    def stand_in(self) -> Any:
        """Parameters of the right shapes, for a run in which the prior does not matter."""

    def __call__(self, rows: OutputRows) -> Any: ...


def empirical_prior(name: str, rule: Rule, rows: Callable[..., OutputRows], *data: Any) -> Any:
    """`rule(rows(*data))`, unless a backend supplies the parameters."""
    message = {
        "type": MESSAGE,
        "name": name,
        "rule": rule,
        "fn": partial(computed, rule, rows, *data),
        "args": (),
        "kwargs": {},
        "value": None,
    }
    return apply_stack(message)["value"]


def computed(rule: Rule, rows: Callable[..., OutputRows], *data: Any) -> Any:
    """`rule(rows(*data))` in NumPy, also where JAX traces some of the data."""
    traced = {i: x for i, x in enumerate(data) if isinstance(x, jax.core.Tracer)}
    if not traced:
        return rule(rows(*data))
    dtype = jax.dtypes.canonicalize_dtype(np.float64)

    def on_host(values: dict[int, Any]) -> Any:
        given = (np.asarray(values[i], float) if i in values else x for i, x in enumerate(data))
        return jax.tree.map(lambda x: np.asarray(x, dtype), rule(rows(*given)))

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype), rule.stand_in())
    fixed = jax.lax.stop_gradient(traced)
    return jax.pure_callback(on_host, shapes, fixed, vmap_method="sequential")
