"""A model together with its data, and the sites that they make."""

from __future__ import annotations

import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from scipy import sparse

from ..errors import NotConjugateError
from .arguments import (
    Argument,
    Key,
    assembled,
    label,
)
from .families import coordinate_shape
from .missing import MaskMissing, unwrap
from .program import evaluate, user_line

_TRACING = threading.RLock()  # NumPyro keeps one stack of handlers for the whole process
_TRULY_FLOAT32: weakref.WeakSet[Any] = weakref.WeakSet()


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


@dataclass(frozen=True, eq=False)
class Call:
    """A model and its named, cleaned arguments."""

    model: Callable[..., Any]
    names: tuple[str, ...]  # of the model's positional parameters
    positional: int  # how many arguments go by position
    arguments: Mapping[Key, Argument]

    def __reduce__(self) -> tuple:
        return Call, tuple(getattr(self, f.name) for f in fields(self))

    def run(self) -> Any:
        """The model on its data, with NaN observations masked: a model without arguments."""
        with MaskMissing(self._has_gaps):
            return self._unmasked()

    def _unmasked(self) -> Any:
        args, kwargs = assembled(self.names, self.positional, self.arguments)
        return self.model(*args, **kwargs)

    def with_values(self, values: Mapping[Key, Any]) -> Call:
        """The same call with some arguments replaced."""
        changed = {
            key: replace(self.arguments[key], value=v, index=None, checksum=None)
            for key, v in values.items()
        }
        return replace(self, arguments={**self.arguments, **changed})

    def trace(self, values: Mapping[str, Any], *, masked: bool = True) -> dict[str, dict[str, Any]]:
        """NumPyro's trace, with unobserved sites at `values` or else at zero. For JAX to trace.

        A value may be a function of the site's distribution.
        """

        def value(site: dict[str, Any]) -> Any:
            if site["type"] != "sample" or site["is_observed"]:
                return None
            if site["name"] in values:
                given = values[site["name"]]
                return given(site["fn"]) if callable(given) else given
            shape = site["kwargs"]["sample_shape"] + site["fn"].shape()
            return jnp.zeros(shape, int if site["fn"].support.is_discrete else float)

        model = handlers.seed(
            handlers.substitute(self.run if masked else self._unmasked, substitute_fn=value),
            np.zeros(2, np.uint32),
        )
        tracer = handlers.trace(model)
        try:
            with handlers.block():
                return tracer.get_trace()
        except (jax.errors.ConcretizationTypeError, *_CONVERSIONS) as error:
            seen = [s["name"] for s in tracer.trace.values() if site_kind(s) == "latent"]
            if not seen:
                raise
            lines = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
            raise NotConjugateError(
                f"the model hands a traced value to Python or NumPy{user_line(lines[::-1])}, as an "
                f"`if` on the latent site {' or '.join(map(repr, seen))} would. No backend can "
                "trace that: use jnp.where and jax.numpy functions."
            ) from error

    @cached_property
    def sites(self) -> dict[str, Site]:
        """The sample and deterministic sites, in the model's order."""
        with _TRACING, jax.enable_x64(True):
            try:
                sites, narrow = self._discover()
                if not narrow or self.model in _TRULY_FLOAT32:
                    return sites
            except TypeError as error:
                if "float32" not in str(error):
                    raise
            # An array that the model closes over stays float32 while JAX's caches hold it so.
            jax.clear_caches()
            sites, narrow = self._discover()
            if narrow:
                _TRULY_FLOAT32.add(self.model)
            return sites

    def named(self, kind: str) -> tuple[str, ...]:
        """The names of the sites of one kind."""
        return tuple(name for name, site in self.sites.items() if site.kind == kind)

    @cached_property
    def observed(self) -> dict[str, np.ndarray]:
        """The values of the observed sites, with NaN where one is missing or masked."""

        def values() -> dict[str, Any]:
            trace, found = self.trace({}), {}
            for name in self.named("observed"):
                base, mask = unwrap(trace[name]["fn"])
                mask = jnp.reshape(mask, jnp.shape(mask) + (1,) * base.event_dim)
                value = jnp.broadcast_to(trace[name]["value"], self.sites[name].shape)
                found[name] = jnp.where(mask, value, np.nan)
            return found

        with float64(self):
            return evaluate(values)

    @cached_property
    def _labels(self) -> tuple[dict[str, list[str]], dict[str, Any]]:
        from .labels import axis_labels

        return axis_labels(self)

    @property
    def dims(self) -> dict[str, list[str]]:
        """A name for every axis of every site."""
        return self._labels[0]

    @property
    def coords(self) -> dict[str, Any]:
        """Labels for the axes that have them."""
        return self._labels[1]

    def require_finite(self, *, excuse_missing: bool = True) -> None:
        """Raise if an argument holds an infinity, or a NaN that is not a missing observation."""
        for key, argument in self.arguments.items():
            value = argument.value
            if sparse.issparse(value):
                entries = value.tocoo()
                numbers, places = entries.data, np.column_stack(entries.coords)
            elif isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim:
                numbers, places = value, None
            else:
                continue
            bad = ~np.isfinite(numbers)
            if bad.any() and places is None:
                bad &= ~self._in_missing_rows(value, excuse_missing)
            if bad.any():
                at = np.argwhere(bad)[0]
                place = _place(argument, at if places is None else places[at[0]])
                raise ValueError(
                    f"{label(key)} has {numbers[tuple(at)]} at {place}. Drop that row or fill in "
                    "the value; only an observation may be missing, written as NaN."
                )

    def explain_nonfinite(self) -> NoReturn:
        """Raise, saying where the NaN or infinity in the model's rows came from."""
        self.require_finite()
        raise ValueError(
            "the model computes a NaN or an infinity from its data, as with the log of a negative "
            "number or a division by zero. Check the means and scales of its sites."
        )

    def require_unchanged(self) -> None:
        """Raise if an array that was too large to copy has been changed in place."""
        for key, argument in self.arguments.items():
            if not argument.unchanged():
                raise ValueError(
                    f"{label(key)} was changed in place after the fit. Fit again, or fit on a copy."
                )

    def _in_missing_rows(self, value: np.ndarray, whole_rows: bool) -> np.ndarray:
        excused = np.zeros(value.shape, bool)
        for observed in self.observed.values():
            gaps = np.isnan(observed)
            if gaps.size == value.size and (
                whole_rows or np.array_equal(observed.ravel(), value.ravel(), equal_nan=True)
            ):
                excused |= gaps.reshape(value.shape) & np.isnan(value)
            elif whole_rows and gaps.shape == value.shape[: gaps.ndim] and gaps.ndim:
                excused[gaps] = True
        return excused

    def _has_gaps(self, site: str, size: int) -> bool:
        """Whether an observed value that JAX computes takes a NaN over from an argument."""
        arrays = [a.value for a in self.arguments.values() if isinstance(a.value, np.ndarray)]
        gaps = any(a.size == size and a.dtype.kind == "f" and np.isnan(a).any() for a in arrays)
        return gaps and site in self._sites_with_nan

    @cached_property
    def _sites_with_nan(self) -> set[str]:
        def look() -> dict[str, Any]:
            sites = self.trace({}, masked=False).values()
            return {
                s["name"]: jnp.isnan(s["value"]).any() for s in sites if site_kind(s) == "observed"
            }

        with jax.core.eval_context():
            return {name for name, found in evaluate(look).items() if found}

    def _discover(self) -> tuple[dict[str, Site], bool]:
        sites = {}

        def look() -> None:
            for name, message in self.trace({}).items():
                if message["type"] == "plate" and message["args"][1] not in (
                    None,
                    message["args"][0],
                ):
                    raise NotConjugateError(
                        f"plate {name!r} is subsampled, so the density is random. Remove "
                        "subsample_size: every backend here reads all the rows."
                    )
                if kind := site_kind(message):
                    sites[name] = _describe(message, kind)

        try:
            constants = jax.make_jaxpr(look)().consts
        except Exception as error:
            shapes = [f"{label(k)} {a.shape}" for k, a in self.arguments.items() if a.shape]
            error.add_note(f"The arguments have shapes: {', '.join(shapes) or 'none'}.")
            if any(sparse.issparse(a.value) for a in self.arguments.values()):
                error.add_note("Multiply by a sparse matrix with the operator, as in X @ w.")
            raise
        return sites, any(c.dtype == np.float32 and not isinstance(c, jax.Array) for c in constants)


_CONVERSIONS = (jax.errors.TracerArrayConversionError, jax.errors.TracerIntegerConversionError)


@contextmanager
def float64(call: Call) -> Iterator[None]:
    """The context in which to trace `call.run`: double precision, and one thread at a time."""
    call.sites  # noqa: B018
    with _TRACING, jax.enable_x64(True):
        yield


def site_kind(message: dict[str, Any]) -> str | None:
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


def _place(argument: Argument, at: np.ndarray) -> str:
    if len(at) > 2:
        return f"index {tuple(at.tolist())}"
    row = f"row {at[0]}"
    if argument.index is not None and str(argument.index[at[0]]) != str(at[0]):
        row += f" (labelled {argument.index[at[0]]})"
    if len(at) == 1:
        return row
    return f"{row}, column {argument.columns[at[1]] if argument.columns else int(at[1])!r}"
