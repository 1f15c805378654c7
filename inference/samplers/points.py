"""A point is the values of some sites, flattened and joined in the order of their shapes."""

from collections.abc import Iterable, Mapping
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np

_FEW = 16  # entries, as many as importance sampling takes
Shapes = Mapping[str, tuple[int, ...]]


def site_sizes(shapes: Shapes) -> np.ndarray:
    return np.array([prod(shape) for shape in shapes.values()], int)


def smallest_sites(shapes: Shapes) -> np.ndarray:
    """The places of a few entries, from the smallest sites, which tend to shape the rest."""
    sizes = site_sizes(shapes)
    return np.argsort(np.repeat(sizes, sizes), kind="stable")[:_FEW]


def as_sites(point: Any, shapes: Shapes) -> dict[str, Any]:
    """The sites' values, from a point that JAX traces."""
    parts = jnp.split(point, np.cumsum(site_sizes(shapes))[:-1])
    return {name: x.reshape(shapes[name]) for name, x in zip(shapes, parts, strict=False)}


def as_point(values: Iterable[Any]) -> Any:
    return jnp.concatenate([jnp.ravel(x) for x in values])
