"""The Gaussian distribution on a graph, with the support that samplers need."""

import warnings
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, biject_to, constraints
from numpyro.distributions.transforms import Transform

from .graph import Graph, as_graph, grounded_factor
from .graph_guides import (
    Follower,
    follower_of,
    refuse_lost_support,
    request_replay,
    scored_for_a_guide,
)

_SUM_ROUNDING = 100  # in machine epsilons: what rounding may leave of a component's zero sum


class GraphNormal(Distribution):
    """N(loc, scale² L†): values that differ little across heavy edges.

    `value − loc` sums to zero on each connected component, and the density is normalised on that
    subspace. `log_prob` ignores a constant added to a component. `loc` and `scale` may be latent.

    Args:
        graph: a networkx graph, or a dense or sparse Laplacian or adjacency matrix.
        scale: positive, of shape `batch`.
        loc: a number, or of shape `batch + (nodes,)`.
        nodes: the labels in the order of the value's entries. By default a networkx graph's
            integer nodes are sorted, and other nodes keep the graph's order.
    """

    arg_constraints: ClassVar = {"loc": constraints.real_vector, "scale": constraints.positive}  # type: ignore[misc]
    reparametrized_params: ClassVar = ["loc", "scale"]  # type: ignore[misc]
    pytree_aux_fields = ("graph",)

    def __init__(
        self,
        graph: Any,
        scale: Any = 1.0,
        loc: Any = 0.0,
        *,
        nodes: Sequence[Hashable] | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.graph = as_graph(graph, nodes)
        size = self.graph.size
        if np.shape(loc)[-1:] not in [(), (1,), (size,)]:
            raise ValueError(f"'loc' has shape {np.shape(loc)}, but the graph has {size} nodes.")
        _warn_isolated(self.graph)
        request_replay()
        scale, loc = (jnp.asarray(_anew(x), dtype=float) for x in (scale, loc))
        batch_shape = jnp.broadcast_shapes(scale.shape, loc.shape[:-1])
        # Both get every batch axis, so that they stay aligned when scan or vmap stacks them.
        self.scale = scale.reshape((1,) * (len(batch_shape) - scale.ndim) + scale.shape)
        self.loc = loc + jnp.zeros((1,) * len(batch_shape) + (size,))
        super().__init__(batch_shape, (size,), validate_args=validate_args)

    @property
    def support(self) -> constraints.Constraint:
        return _ComponentsSumToZero(self.graph, self.loc, follower_of(self))

    @property
    def mean(self) -> jax.Array:
        return jnp.broadcast_to(self.loc, self.shape())

    @property
    def zero_sum_components(self) -> np.ndarray:
        """The connected component of each node. See `DeclaredGaussian`."""
        return self.graph.component

    def gaussian_residuals(self, value: Any) -> tuple[Any, Any, Any, Any]:
        """The density as one residual for each edge. See `DeclaredGaussian`."""
        graph, gap = self.graph, value - self.loc
        residual = (gap[..., graph.source] - gap[..., graph.target]) * np.sqrt(graph.weight)
        share = len(graph.free) / max(len(graph.weight), 1)  # the rank, spread over the edges
        return residual, self.scale[..., None], share, graph.log_pdet / 2

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        graph, rank = self.graph, len(self.graph.free)
        if np.shape(value)[-1:] != self.event_shape:
            raise ValueError(
                f"The value has shape {np.shape(value)}, but the graph has {graph.size} nodes."
            )
        refuse_lost_support()
        source, target, weight = map(_anew, (graph.source, graph.target, graph.weight))
        centred = jnp.asarray(_anew(value)) - self.loc
        energy = (centred[..., source] - centred[..., target]) ** 2 @ weight
        if scored_for_a_guide():
            # Off the support, the data would not inform loc. A NaN also reaches the gradient.
            # The slack is generous, as guide and model each round their own loc.
            slack = jnp.finfo(centred.dtype).eps ** 0.5
            energy *= jnp.where(_is_balanced(graph, _anew(value), self.loc, slack), 1, np.nan)
        constant = graph.log_pdet - rank * np.log(2 * np.pi)
        return 0.5 * (constant - energy / self.scale**2) - rank * jnp.log(self.scale)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        shape, dtype = self.shape(sample_shape), np.dtype(jnp.result_type(float))
        # The draws cross as bytes, because the callback's thread may have another precision.
        result = jax.ShapeDtypeStruct((*shape, dtype.itemsize), np.uint8)
        draw = partial(_standard_draws, self.graph, shape, dtype)
        seed = jax.random.bits(key, (4,), np.uint32)
        raw = jax.pure_callback(draw, result, seed, vmap_method="sequential")
        return self.loc + self.scale[..., None] * jax.lax.bitcast_convert_type(raw, dtype)


def _anew(array: Any) -> Any:
    """A new view of a NumPy array, and anything else as it is.

    JAX remembers an array's precision by its identity, so one that it has traced in float32 would
    stay float32 in a later float64 trace. A graph's arrays are shared between all its models.
    """
    return array.view() if isinstance(array, np.ndarray) else array


def _standard_draws(graph: Graph, shape: tuple[int, ...], dtype: Any, seed: Any) -> np.ndarray:
    """L†Bᵀ√w z with a standard normal z on each edge: its covariance is L†LL† = L†."""
    rng, size = np.random.default_rng(np.asarray(seed)), graph.size
    draws, counts = np.zeros(shape).reshape(-1, size), np.bincount(graph.component)
    root, factor = np.sqrt(graph.weight), grounded_factor(graph)
    for draw in draws:
        flow = root * rng.standard_normal(len(root))
        net = np.bincount(graph.source, flow, size) - np.bincount(graph.target, flow, size)
        draw[graph.free] = factor.solve(net[graph.free])
        draw -= (np.bincount(graph.component, draw) / counts)[graph.component]
    return draws.astype(dtype).view(np.uint8).reshape(*shape, dtype.itemsize)


def _warn_isolated(graph: Graph) -> None:
    isolated = np.flatnonzero(np.bincount(graph.component)[graph.component] == 1)
    if len(isolated):
        first = graph.nodes[isolated[0]] if graph.nodes else isolated[0]
        others = f", as are {len(isolated) - 1} more" if len(isolated) > 1 else ""
        warnings.warn(
            f"GraphNormal: node {first} is isolated and pinned to zero (that is, to loc){others}. "
            "Connect it, or add an independent effect for each node.",
            stacklevel=4,  # past the constructor and NumPyro's metaclass, to the model's line
        )


def _component_sums(graph: Graph, value: Any) -> jax.Array:
    """The sum over each node's component, broadcastable against `value`."""
    count = graph.size - len(graph.free)
    if count == 1:
        return jnp.sum(value, axis=-1, keepdims=True)
    component = _anew(graph.component)
    sums = jnp.zeros((*value.shape[:-1], count), value.dtype).at[..., component].add(value)
    return sums[..., component]


def _is_balanced(graph: Graph, value: Any, loc: Any, slack: Any) -> jax.Array:
    """Whether `value − loc` sums to zero on each component, to this share of their size."""
    magnitude = _component_sums(graph, jnp.abs(value) + jnp.abs(loc))
    return jnp.all(jnp.abs(_component_sums(graph, value - loc)) <= slack * magnitude, axis=-1)


class _ComponentsSumToZero(constraints.greater_than):
    """The support moves with `loc`, which may be latent.

    NumPyro re-evaluates a support for each draw only if it is a bound held in an array. Without
    the vacuous bound, MCMC would report every draw about the initial `loc`. An automatic guide
    never re-evaluates it, so there the support asks its `follower` where `loc` is now.
    """

    event_dim = 1
    lower_bound = np.array(-np.inf)

    def __init__(self, graph: Graph, loc: Any, follower: Follower | None = None) -> None:
        self.graph, self.loc, self._follower = graph, loc, follower

    @property
    def follower(self) -> Follower | None:
        """None unless `loc` is that of a guide's first run, and can have changed since."""
        return self._follower if self._follower and self._follower.parents else None

    def at(self, value: Any) -> Any:
        """The support as it is now, for a site that has this value."""
        return self.follower.support_at(value) if self.follower else self

    def __call__(self, x: Any) -> jax.Array:
        x = _anew(x)
        loc = self.at(x).loc
        return _is_balanced(
            self.graph, x, loc, _SUM_ROUNDING * jnp.finfo(jnp.result_type(x, loc)).eps
        )

    def __repr__(self) -> str:
        return "ComponentsSumToZero()"

    def feasible_like(self, prototype: Any) -> jax.Array:
        return jnp.broadcast_to(self.loc, jnp.shape(prototype))

    def tree_flatten(self) -> Any:
        return (self.loc,), (("loc",), {"graph": self.graph, "_follower": self._follower})

    def eq(self, other: object, static: bool = False) -> bool:
        same_graph = isinstance(other, type(self)) and self.graph == other.graph
        return same_graph and self.loc is other.loc  # type: ignore[attr-defined]


class _Embed(Transform):
    """An isometry onto the support: one Householder reflection for each component."""

    def __init__(self, support: _ComponentsSumToZero) -> None:
        self.support = support

    @property
    def domain(self) -> constraints.Constraint:
        return constraints.real_vector

    @property
    def codomain(self) -> constraints.Constraint:
        return self.support

    def _reflect(self, value: jax.Array) -> jax.Array:
        """Exchange each component's first axis with its constant direction, up to sign."""
        graph = self.support.graph
        constant = np.bincount(graph.component)[graph.component] ** -0.5
        normal = constant + 1
        normal[graph.free] -= 1
        return value - normal / (1 + constant) * _component_sums(graph, normal * value)

    def __call__(self, x: Any) -> jax.Array:
        if follower := self.support.follower:
            return follower.value_at(x)
        graph, x = self.support.graph, _anew(x)
        free = jnp.zeros((*x.shape[:-1], graph.size), x.dtype).at[..., _anew(graph.free)]
        padded = free.set(x, unique_indices=True, indices_are_sorted=True)
        return self.support.loc + self._reflect(padded)

    def _inverse(self, y: Any) -> jax.Array:
        return self._reflect(_anew(y) - self.support.at(y).loc)[..., _anew(self.support.graph.free)]

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> jax.Array:
        return jnp.zeros(jnp.shape(y)[:-1])

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], self.support.graph.size)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], len(self.support.graph.free))

    def tree_flatten(self) -> Any:
        return (self.support,), (("support",), {})


biject_to.register(_ComponentsSumToZero, _Embed)
