"""Find the lookups of a model whose faulty indices bear on its results."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions.transforms import biject_to

from ..tracing.lookups import Fault, Run, line_of, lookups
from ..tracing.program import trace
from .call import Call, float64
from .containers import Key
from .missing import unwrap
from .outline import site_kind
from .probes import same

# Names a lookup across runs on other data: its program, its line, and its turn on that line.
Lookup = tuple[int, str, int]


class Results:
    """The programs of the sites' densities, entry by entry, and of the deterministic sites.

    Args:
        predicting: whether masked rows count too, since they get a prediction.
        changed: other values for some of the call's arguments.
    """

    def __init__(self, call: Call, predicting: bool, changed: dict[Key, Any] | None = None) -> None:
        self.call, self.predicting = call, predicting
        with float64(call):
            program, (densities, derived) = trace(lambda: self._traced(changed or {}))
        self.densities, self.derived = program.only(densities), program.only(derived)

    def with_value(self, key: Key, value: Any) -> Results:
        """The results if one argument had another value."""
        return Results(self.call, self.predicting, {key: value})

    def harmful_faults(self) -> Iterator[tuple[Lookup, Fault]]:
        """The faulty lookups that bear on a result: it changes if they give other values.

        In a fit, a lookup that serves a density is judged by that alone, so masked rows do not
        count even if a deterministic site holds them.
        """
        judged: set[int] = set()
        for plain, names in self._runs:
            for fault in plain.faults.values():
                if id(fault.op) not in judged:
                    altered = Run(plain.program, fault)()
                    if not all(map(same, plain.outputs, altered.outputs, strict=True)):
                        yield names[id(fault.op)], fault
            if not self.predicting:
                judged.update(names)

    def negatives(self, lookup: Lookup) -> np.ndarray:
        """The negative indices of one lookup, with 0 in place of the others."""
        run, names = self._runs[lookup[0]]
        found = {name: run.negatives.get(op, []) for op, name in names.items()}[lookup]
        return np.concatenate([np.zeros(0, int), *map(np.ravel, found)])

    @cached_property
    def _runs(self) -> list[tuple[Run, dict[int, Lookup]]]:
        """A run of each program, and the names of its lookups by their `id`."""
        runs = []
        for number, program in enumerate((self.densities, self.derived)):
            turns, names = Counter[str](), {}
            for op in lookups(program):
                line = line_of(op)
                names[id(op)] = number, line, turns[line]
                turns[line] += 1
            runs.append((Run(program)(), names))
        return runs

    def _traced(self, changed: dict[Key, Any]) -> tuple[list[Any], list[Any]]:
        call = self.call.with_values(changed) if changed else self.call
        sites = call.trace(dict.fromkeys(self.call.named("latent"), _generic)).values()
        densities, derived = [], []
        for site in filter(site_kind, sites):
            if site["type"] == "deterministic":
                derived.append(jnp.asarray(site["value"]))
            elif self.predicting:
                densities.append(unwrap(site["fn"])[0].log_prob(site["value"]))
            else:
                weight = 1.0 if site["scale"] is None else site["scale"]
                densities.append(weight * site["fn"].log_prob(site["value"]))
        return densities, derived


def _generic(fn: Any) -> Any:
    """A value in a distribution's support, whose entries differ where they can."""
    rng = np.random.default_rng(0)
    if not fn.support.is_discrete:
        with suppress(NotImplementedError):
            transform = biject_to(fn.support)
            return transform(
                jnp.asarray(rng.uniform(0.2, 0.8, transform.inverse_shape(fn.shape())))
            )
    return fn.support.feasible_like(jnp.zeros(fn.shape(), int if fn.support.is_discrete else float))
