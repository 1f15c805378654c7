"""A model together with its data, and the sites that they make."""

import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.primitives import Messenger
from scipy import sparse

from ppl_models import empirical

from ..errors import NotConjugateError
from ..tracing.lookups import RangeTest
from ..tracing.program import evaluate, user_line
from .arguments import Argument, assembled
from .containers import Key, label
from .dimensions import dims_and_coords
from .missing import MaskMissing, obs_mask_pairs, unwrap
from .outline import Outline, Site, outline, site_kind
from .watch import Watch

TRACING = threading.RLock()  # NumPyro keeps one stack of handlers for the whole process


@dataclass(frozen=True, eq=False)
class Call:
    """A model and its named, cleaned arguments."""

    model: Callable[..., Any]
    names: tuple[str, ...]  # of the model's positional parameters
    positional: int  # how many arguments go by position
    arguments: Mapping[Key, Argument]
    watch: Watch = field(default_factory=Watch)

    def __reduce__(self) -> tuple:
        return Call, (self.model, self.names, self.positional, self.arguments)

    def run(self, *, enumerating: bool = False) -> Any:
        """The model on its data, with NaN observations masked: a model without arguments."""
        with jax.core.eval_context():
            priors = self.empirical_priors
        return self._run(priors, masked=True, enumerating=enumerating)

    def _run(
        self, priors: Mapping[str, Any] | None, masked: bool, enumerating: bool = False
    ) -> Any:
        args, kwargs = assembled(self.names, self.positional, self.arguments)
        has_gaps = self._has_gaps_in_any_step if enumerating else self.has_gaps
        missing = MaskMissing(has_gaps, self.observed_partner, enumerating)
        with missing if masked else nullcontext(), _Supply(priors):
            return self.watch.as_fitted(self.model)(*args, **kwargs)

    def with_values(self, values: Mapping[Key, Any]) -> Call:
        """The same call with some arguments replaced."""
        changed = {
            key: replace(self.arguments[key], value=v, index=None, checksum=None)
            for key, v in values.items()
        }
        return replace(self, arguments={**self.arguments, **changed})

    def trace(
        self,
        values: Mapping[str, Any],
        *,
        masked: bool = True,
        priors: Mapping[str, Any] | None = None,
    ) -> dict[str, dict[str, Any]]:
        """NumPyro's trace, with unobserved sites at `values` or else at zero. For JAX to trace.

        A value may be a function of the site's distribution. Without `priors`, stand-ins take
        the place of `empirical_priors`.
        """

        def value(site: dict[str, Any]) -> Any:
            if site["type"] != "sample" or site["is_observed"]:
                return None
            if site["name"] in values:
                given = values[site["name"]]
                return given(site["fn"]) if callable(given) else given
            shape = site["kwargs"]["sample_shape"] + site["fn"].shape()
            return jnp.zeros(shape, int if site["fn"].support.is_discrete else float)

        model = handlers.substitute(partial(self._run, priors, masked), substitute_fn=value)
        model = handlers.seed(model, np.zeros(2, np.uint32))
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

    @property
    def sites(self) -> dict[str, Site]:
        """The sample and deterministic sites, in the model's order."""
        return self._outline.sites

    @property
    def empirical_rules(self) -> dict[str, empirical.Rule]:
        """By name, the priors that the model takes from all its rows."""
        return self._outline.rules

    @property
    def index_test(self) -> RangeTest | None:
        """The test that no index of the model is out of range or negative, if it has any."""
        return self._outline.index_test

    @cached_property
    def empirical_priors(self) -> dict[str, Any]:
        """The parameters of those priors, as the model itself computes them."""

        def computed() -> dict[str, Any]:
            sites = self.trace({})
            return {name: sites[name]["fn"]() for name in self.empirical_rules}

        if not self.empirical_rules:
            return {}
        with float64(self):
            return evaluate(computed)

    @cached_property
    def _outline(self) -> Outline:
        with TRACING, jax.enable_x64(True):
            self.watch.verify(self.model)
            try:
                return outline(self.model, partial(self.trace, {}))
            except Exception as error:
                shapes = [f"{label(k)} {a.shape}" for k, a in self.arguments.items() if a.shape]
                error.add_note(f"The arguments have shapes: {', '.join(shapes) or 'none'}.")
                if any(sparse.issparse(a.value) for a in self.arguments.values()):
                    error.add_note("Multiply by a sparse matrix with the operator, as in X @ w.")
                raise

    def require_the_users_draws(self) -> None:
        """Refuse a model that draws other random numbers here than it does for the user."""
        if self._outline.draws_in_64_bits and jnp.result_type(float) == np.float32:
            raise ValueError(
                "the model draws random numbers from a key of its own, and they would be other "
                "numbers in the double precision of this fit. Draw them outside the model, give "
                "the draw a 32-bit dtype, or call numpyro.enable_x64()."
            )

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
        return dims_and_coords(self)

    @property
    def dims(self) -> dict[str, list[str]]:
        """A name for every axis of every site."""
        return self._labels[0]

    @property
    def coords(self) -> dict[str, Any]:
        """Labels for the axes that have them."""
        return self._labels[1]

    def require_finite(self, *, excuse_missing: bool = True) -> None:
        """Raise if an argument holds an infinity, or a NaN that is not a missing observation.

        Args:
            excuse_missing: whether anything may stand in a row whose observation is missing.
        """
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
        if gappy := [k for k in self.named("observed")[:-1] if np.isnan(self.observed[k]).any()]:
            raise ValueError(
                f"the model computes a NaN from its data, perhaps from a missing value of "
                f"{gappy[0]!r} that a later site reads. Drop those rows, or give that site "
                "obs_mask, which infers them."
            )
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
        """Which entries of an argument are missing observations, or lie in the rows of such."""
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

    def has_gaps(self, site: str, value: Any) -> bool:
        """Whether the observed value of a site holds a NaN. The value may be a JAX tracer."""
        if not isinstance(value, jax.core.Tracer):
            return np.asarray(value).dtype.kind == "f" and bool(np.isnan(value).any())
        arrays = [a.value for a in self.arguments.values() if isinstance(a.value, np.ndarray)]
        gaps = (a.size == value.size and a.dtype.kind == "f" and np.isnan(a).any() for a in arrays)
        return value.dtype.kind == "f" and any(gaps) and site in self.sites_with_nan

    def _has_gaps_in_any_step(self, site: str, value: Any) -> bool:
        """To sum over a scan, NumPyro splits its first steps off under a prefix."""
        return site.replace("_PREV_", "") in self.sites_with_nan

    def observed_partner(self, site: str) -> str | None:
        """For a latent site that `obs_mask` made, the observed one."""
        return self._obs_mask_pairs.get(site) if site.endswith("_unobserved") else None

    @cached_property
    def _obs_mask_pairs(self) -> dict[str, str]:
        pairs: dict[str, str] = {}
        jax.make_jaxpr(lambda: pairs.update(obs_mask_pairs(self.trace({}, masked=False))))()
        return pairs

    @cached_property
    def sites_with_nan(self) -> set[str]:
        def look() -> dict[str, Any]:
            sites = self.trace({}, masked=False).values()
            return {
                s["name"]: jnp.isnan(s["value"]).any() for s in sites if site_kind(s) == "observed"
            }

        with jax.core.eval_context():
            return {name for name, found in evaluate(look).items() if found}


class _Supply(Messenger):
    """Give a model its empirical priors, and its observations as arrays.

    The model also gets the same random keys on every run, as it does under MCMC.
    """

    def __init__(self, priors: Mapping[str, Any] | None) -> None:
        super().__init__()
        self.priors, self.keys = priors, count()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None and msg["kwargs"]["rng_key"] is None:
            msg["value"] = jax.random.fold_in(jax.random.key(0), number := next(self.keys))
            msg["name"] = f"key {number}"  # so that the trace shows it
        elif msg["type"] == "sample" and msg["is_observed"]:
            traced = isinstance(msg["value"], jax.core.Tracer)
            msg["value"] = msg["value"] if traced else np.asarray(msg["value"])
        elif msg["type"] == empirical.MESSAGE:
            given = (self.priors or {}).get(msg["name"])
            msg["value"] = msg["rule"].stand_in() if given is None else given


_CONVERSIONS = (jax.errors.TracerArrayConversionError, jax.errors.TracerIntegerConversionError)


@contextmanager
def float64(call: Call) -> Iterator[None]:
    """The context in which to trace `call.run`: double precision, and one thread at a time."""
    call.sites  # noqa: B018
    with TRACING, jax.enable_x64(True):
        call.watch.verify(call.model)
        yield


def messages(call: Call) -> dict[str, dict[str, Any]]:
    """NumPyro's trace, of which only the structure may be read, and no value."""
    found: dict[str, dict[str, Any]] = {}
    with float64(call):
        jax.eval_shape(lambda: found.update(call.trace({})))
    return found


def _place(argument: Argument, at: np.ndarray) -> str:
    """Such as "row 3, column 'age'", for an error message."""
    if len(at) > 2:
        return f"index {tuple(at.tolist())}"
    row = f"row {at[0]}"
    if argument.index is not None and str(argument.index[at[0]]) != str(at[0]):
        row += f" (labelled {argument.index[at[0]]})"
    if len(at) == 1:
        return row
    return f"{row}, column {argument.columns[at[1]] if argument.columns else int(at[1])!r}"
