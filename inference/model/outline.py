"""What a first run of a model shows: its sites, without their values."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ppl_models import empirical
from ppl_models.declarations import takes_arrays

from ..errors import NotConjugateError
from ..tracing.lookups import RangeTest, range_test
from ..tracing.primitives import draws_in_64_bits, has_lookups
from ..tracing.program import program_of
from .families import coordinate_shape
from .missing import unwrap

# Models whose float32 arrays stayed so after JAX's caches were cleared, with a hash of the arrays.
_TRULY_NARROW: set[tuple[int, int]] = set()


@dataclass(frozen=True)
class Site:
    """What a trace says of one site, without its values."""

    name: str
    kind: str  # "latent", "observed", "deterministic" or "factor"
    shape: tuple[int, ...]
    plates: Mapping[int, str]  # plate names by axis
    event_dim: int = 0  # of the distribution inside any `to_event`
    discrete: bool = False
    coordinates: tuple[int, ...] | None = None  # their shape, for a Gaussian on a subspace


class Outline(NamedTuple):
    """What one trace of a model shows."""

    sites: dict[str, Site]
    rules: dict[str, empirical.Rule]  # of the priors that the model takes from all its rows
    narrow: int | None  # a hash of the model's float32 constants, if it has any
    draws_in_64_bits: bool  # whether it draws random numbers from a key of its own
    index_test: RangeTest | None = None  # of its lookups, if it has any


def outline(model: Any, trace: Callable[[], dict[str, dict[str, Any]]]) -> Outline:
    """The outline of a model, from a function that traces it. JAX must be in double precision."""
    try:
        found = _outline(model, trace)
        if found.narrow is None or (id(model), found.narrow) in _TRULY_NARROW:
            return found
    except TypeError as error:
        if "float32" not in str(error) and "int32" not in str(error):
            raise
    # An array that the model closes over stays 32 bits wide while JAX's caches hold it so.
    jax.clear_caches()
    found = _outline(model, trace)
    if found.narrow is not None:
        _TRULY_NARROW.add((id(model), found.narrow))
    return found


def _outline(model: Any, trace: Callable[[], dict[str, dict[str, Any]]]) -> Outline:
    sites, rules, given_keys = {}, {}, []

    def look() -> list[Any]:
        messages = trace()
        for name, message in messages.items():
            subsampled = message["type"] == "plate" and message["args"][1] is not None
            if subsampled and message["args"][1] != message["args"][0]:
                raise NotConjugateError(
                    f"plate {name!r} is subsampled, so the density is random. Remove "
                    "subsample_size: every backend here reads all the rows."
                )
            if kind := site_kind(message):
                sites[name] = _describe(message, kind)
            elif message["type"] == empirical.MESSAGE:
                rules[name] = message["rule"]
            elif message["type"] == "prng_key":
                given_keys.append(name)
        return traced_arrays(messages)

    closed = jax.make_jaxpr(look)()
    narrow = [c for c in closed.consts if c.dtype == np.float32 and not isinstance(c, jax.Array)]
    digest = zlib.crc32(b"".join(np.asarray(c).tobytes() for c in narrow)) if narrow else None
    looks_up = not takes_arrays(model) and has_lookups(closed.jaxpr)
    index_test = range_test(program_of(closed)) if looks_up else None
    own_draws = not given_keys and draws_in_64_bits(closed.jaxpr)
    return Outline(sites, rules, digest, own_draws, index_test)


def traced_arrays(messages: dict[str, dict[str, Any]]) -> list[Any]:
    """All that JAX computes for the sites of a trace: their parameters, values and weights."""
    parts = [(m.get("fn"), m["value"], m.get("scale")) for m in messages.values() if site_kind(m)]
    return [leaf for leaf in jax.tree.leaves(parts) if isinstance(leaf, jax.core.Tracer)]


def site_kind(message: dict[str, Any]) -> str | None:
    """The `Site.kind` of one of NumPyro's messages, or None if it is no site."""
    if message["type"] == "deterministic":
        return "deterministic"
    if message["type"] != "sample":
        return None
    if type(unwrap(message["fn"])[0]) is dist.Unit:
        return "factor"
    return "observed" if message["is_observed"] else "latent"


def _describe(message: dict[str, Any], kind: str) -> Site:
    shape = jnp.shape(message["value"])
    fn: Any = message.get("fn")
    if kind == "deterministic":
        batch, event_dim, discrete = len(shape), 0, False
    else:
        shape = np.broadcast_shapes(shape, fn.shape()) if kind == "observed" else shape
        batch, event_dim = len(shape) - fn.event_dim, unwrap(fn)[0].event_dim
        discrete = kind != "factor" and fn.support.is_discrete
    plates = {
        batch + frame.dim: frame.name
        for frame in message.get("cond_indep_stack", ())
        if batch + frame.dim >= 0 and shape[batch + frame.dim] == frame.size
    }
    free = coordinate_shape(fn, shape) if kind == "latent" else None
    return Site(message["name"], kind, tuple(shape), plates, event_dim, discrete, free)
