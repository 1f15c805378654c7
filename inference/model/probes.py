"""Run a model on other data than it was given, to see what it says of each row."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_models.frames import is_frame, is_pandas_column

from ..tracing.program import evaluate
from .arguments import SEQUENCES, as_frame, take
from .attempts import attempt
from .call import Call, float64
from .containers import Key
from .missing import unwrap
from .named_values import named_values

Signature = dict[str, np.ndarray]

KEPT_ROWS = 64  # enough to show how rows depend on each other, and quick to trace
KEPT_LABELS = 1000  # a column of text with more values than this names rows, not groups
ROUNDING = 1e-9  # two runs on batches of other sizes differ by less than this share


def hiding_rows(call: Call, lengths: set[int]) -> list[Key]:
    """The arguments that are not arrays, but hold an array that is as long as the rows."""
    found = []
    for key, argument in call.arguments.items():
        if not argument.shape and not isinstance(argument.value, np.ndarray):
            inside = [*_leaves(argument.value), *named_values(argument.value).values()]
            if any(n > 1 and n in lengths for x in inside for n in getattr(x, "shape", ())[:1]):
                found.append(key)
    return found


def _leaves(value: Any) -> list[Any]:
    """Those of a pytree. Unlike JAX's own walk, it takes a dict whose keys cannot be sorted."""
    found = jax.tree.leaves(value, is_leaf=lambda part: isinstance(part, dict))
    parts = (_leaves(list(x.values())) if isinstance(x, dict) else [x] for x in found)
    return [leaf for part in parts for leaf in part]


def row_keys(call: Call) -> tuple[Key, ...]:
    """The arguments whose first axis has the length of an observed site's."""
    lengths = {call.sites[name].shape[:1] for name in call.named("observed")} - {()}
    return tuple(key for key, a in call.arguments.items() if a.shape[:1] in lengths)


def on_few_rows(call: Call, keys: tuple[Key, ...] | None = None) -> Call:
    """The call on a few of its rows, among them every group, if the model can run on those."""
    rows = {k: call.arguments[k] for k in keys or row_keys(call) if k in call.arguments}
    values: dict[Key, Any] = {}
    for length in {a.shape[0] for a in rows.values() if a.shape and a.shape[0] > 2 * KEPT_ROWS}:
        same = {key: a.value for key, a in rows.items() if a.shape[:1] == (length,)}
        kept = [np.linspace(0, length - 1, KEPT_ROWS).astype(int)]
        kept += [_telling_rows(column) for value in same.values() for column in columns_of(value)]
        values |= {key: take(value, np.unique(np.concatenate(kept))) for key, value in same.items()}
    if not values:
        return call
    short = call.with_values(values)
    sites = attempt(lambda: short.sites)
    if sites is None:  # the model fixes the number of rows itself
        return call
    latent = call.named("latent")
    same_latents = all(n in sites and sites[n].shape == call.sites[n].shape for n in latent)
    return short if keys or same_latents else call


def columns_of(value: Any) -> list[np.ndarray]:
    """The columns of a frame, or a value with one axis as the only one. A matrix has none."""
    if is_frame(value):
        frame = as_frame(value)
        return [c.to_numpy() for c in (frame.iter_columns() if len(frame.shape) > 1 else [frame])]
    if type(value) in SEQUENCES:
        return [np.fromiter(value, object, len(value))]
    single = is_pandas_column(value) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return [np.asarray(value)] if single else []


def _telling_rows(column: np.ndarray) -> np.ndarray:
    """The rows to keep: each group's first, or with no groups the least and the greatest."""
    if column.dtype.kind in "OUS":
        names = column.tolist()[::-1]
        first = attempt(lambda: dict(zip(names, range(len(names))[::-1], strict=True))) or {}
        few = len(first) <= min(KEPT_LABELS, len(column) / 2)
        return np.array(list(first.values()) if few else [], int)
    if column.dtype.kind in "iu":
        firsts = np.unique(column, return_index=True)[1]
        return firsts if len(firsts) < len(column) / 2 else firsts[[0, -1]]
    present = np.flatnonzero(column == column)
    if not len(present) or column.dtype.kind not in "fbmM":
        return present[:0]
    return present[[column[present].argmin(), column[present].argmax()]]


def generic_values(call: Call) -> dict[str, np.ndarray]:
    """Values for the latent sites at which nothing cancels by chance."""
    rng = np.random.default_rng(0)
    return {name: rng.uniform(0.2, 0.8, call.sites[name].shape) for name in call.named("latent")}


def signature(
    call: Call, sites: Iterable[str], at: Mapping[str, Any], like: Call | None = None
) -> dict[str, Signature]:
    """For each site its values, and what its distribution is like, entry by entry.

    Args:
        like: a call of the same model whose sites are known, which saves finding those of `call`.
    """

    def describe(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
        trace, found = call.trace(values), {}
        for name in sites:
            site = trace[name]
            found[name] = {"value": site["value"]}
            if site["type"] == "sample":
                base = unwrap(site["fn"])[0]
                shape = np.broadcast_shapes(jnp.shape(site["value"]), site["fn"].shape())
                density = base.log_prob(base.support.feasible_like(jnp.zeros(shape)))
                weight = 1.0 if site["scale"] is None else site["scale"]
                batch = shape[: len(shape) - site["fn"].event_dim]
                if not (batch or jnp.ndim(weight)):
                    batch = shape[: len(shape) - base.event_dim]
                found[name] = {
                    "value": jnp.broadcast_to(site["value"], shape),
                    "density": jnp.broadcast_to(density, shape[: len(shape) - base.event_dim]),
                    "weight": jnp.broadcast_to(
                        weight, np.broadcast_shapes(batch, jnp.shape(weight))
                    ),
                }
        return found

    with float64(like or call):
        return evaluate(describe, dict(at))


def same(first: Any, second: Any) -> bool:
    """Whether two arrays, or two dicts of them, agree up to rounding."""
    if isinstance(first, dict):
        return all(same(first[part], second[part]) for part in first)
    return first.shape == second.shape and np.allclose(first, second, ROUNDING, 0, equal_nan=True)


def disturbed(value: Any) -> Any:
    """Other data of the same shape."""
    if isinstance(value, np.ndarray | float) and np.result_type(value).kind == "f":
        return np.nan_to_num(value) * 1.25 + 0.125
    return value + 1 if isinstance(value, int) else rolled(value)


def rolled(value: Any) -> Any:
    """The same rows, each one place further on."""
    length = len(value) if type(value) in SEQUENCES else next(iter(np.shape(value)), 0)
    return take(value, np.roll(np.arange(length), 1)) if length else value
