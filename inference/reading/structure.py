"""Which latent sites can be solved exactly, and why the others cannot."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from . import families
from .affinity import Dependence, degrees, dependence
from .arguments import Key
from .call import Call, float64, prepare
from .families import Rows
from .missing import unwrap
from .program import Program, trace


@dataclass(frozen=True)
class Structure:
    """What `analyze` found. Print it for the reasons."""

    exact_sites: tuple[str, ...]
    sampled_sites: tuple[str, ...]
    reasons: Mapping[str, str]  # for every latent site
    flat_sites: tuple[str, ...] = ()  # those with an improper prior

    def __repr__(self) -> str:
        width = max(map(len, self.reasons), default=0)
        return "\n".join(
            f"{name:<{width}}  {'exact  ' if name in self.exact_sites else 'sampled'}  {reason}"
            for name, reason in self.reasons.items()
        )


def analyze(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Structure:
    """Say which sites of `model(*args, **kwargs)` have a closed form, without fitting it."""
    return read(prepare(model, args, kwargs)).structure


class Noise(NamedTuple):
    """A conjugate site that scales every Gaussian site."""

    name: str
    sign: float  # 1 for a variance, -1 for a precision
    prior: tuple[int, ...]  # the variables of `families.noise_prior`


@dataclass(frozen=True, eq=False)
class Reading:
    """A traced model. Fields name variables of `program`, whose inputs are the latent sites."""

    call: Call
    program: Program
    shapes: Mapping[str, tuple[int, ...]]  # of the inputs: the coordinates of each latent site
    block: tuple[str, ...]  # the sites that are jointly Gaussian given the others
    rows: Mapping[str, Rows]  # of the Gaussian sites that read the block
    others: Mapping[str, tuple[int, ...]]  # of the remaining sites; the log density comes first
    embedded: Mapping[str, int]  # the values of the sites whose coordinates are not their values
    zero_sum: Mapping[str, np.ndarray]
    noise: Noise | None
    structure: Structure


def read(call: Call, traced: tuple[Key, ...] = ()) -> Reading:
    """Trace a call and prove its structure. `traced` arguments become further inputs."""
    excluded: dict[str, str] = {}
    while True:
        program, found, facts = _trace(call, excluded, traced)
        latent = call.named("latent")
        depends = dependence(program, [*latent, *[None] * len(traced)])
        reasons, block = _choose(call, found, facts, depends, excluded)
        # These were read as Gaussian, but turn out to need their plain density.
        again = {name: reasons[name] for name in found["embedded"] if name not in block}
        for name, rows in found["rows"].items():
            if depends[rows.power].reads:
                again[name] = "its mask or scale depends on a latent site"
        if not again:
            break
        excluded |= again

    noise = _conjugate_noise(program, found, facts, depends, latent, block)
    if noise:
        reasons[noise.name] = "a conjugate scale of every Gaussian site"
    exact = tuple(name for name in latent if name in block or (noise and name == noise.name))
    sampled = tuple(name for name in latent if name not in exact)
    rows = {
        name: rows
        for name, rows in found["rows"].items()
        if not sampled or name in block or depends[rows.residual].reads.intersection(block)
    }
    structure = Structure(exact, sampled, reasons, tuple(facts["flat"]))
    shapes, zero_sum = facts["shapes"], facts["zero_sum"]
    others = {k: v for k, v in found["others"].items() if not (noise and k == noise.name)}
    return Reading(
        call, program, shapes, block, rows, others, found["embedded"], zero_sum, noise, structure
    )


def substitutes(coordinates: Mapping[str, Any], embedded: Any) -> dict[str, Any]:
    """Values for `Call.trace`, from coordinates."""
    return {
        name: partial(families.embed, coordinates=value) if name in embedded else value
        for name, value in coordinates.items()
    }


def _trace(call: Call, excluded: Mapping[str, str], traced: tuple[Key, ...]) -> tuple:
    latent = call.named("latent")
    shapes = {name: call.sites[name].shape for name in latent}
    subspace = {
        name: free
        for name in latent
        if name not in excluded and (free := call.sites[name].coordinates) is not None
    }
    shapes |= subspace
    facts: dict[str, Any] = {"shapes": shapes, "zero_sum": {}, "flat": [], "type": {}, "sign": {}}

    def densities(values: list[Any], data: list[Any]) -> dict[str, dict[str, Any]]:
        inputs = dict(zip(latent, values, strict=True))
        bound = call.with_values(dict(zip(traced, data, strict=True)))
        found: dict[str, dict[str, Any]] = {"rows": {}, "others": {}, "embedded": {}, "noise": {}}
        for name, site in bound.trace(substitutes(inputs, subspace)).items():
            if site["type"] != "sample":
                continue
            base, mask = unwrap(site["fn"])
            facts["type"][name] = type(base).__name__
            if name in inputs and families.is_improper(base, mask):
                facts["flat"].append(name)
            if name in subspace:
                found["embedded"][name] = site["value"]
                if (groups := families.zero_sum_groups(base, shapes[name])) is not None:
                    facts["zero_sum"][name] = groups
            if families.is_flat(base) and name not in excluded:
                continue
            if families.is_gaussian(site) and name not in excluded:
                coordinates = inputs[name] if name in subspace else None
                found["rows"][name] = families.rows(site, coordinates)
            elif name in inputs and (prior := families.noise_prior(site)):
                facts["sign"][name], found["noise"][name] = prior
                found["others"][name] = prior[1]
            else:
                density = site["fn"].log_prob(site["value"])
                total = jnp.sum(density if site["scale"] is None else density * site["scale"])
                bounds = jax.tree.leaves(site["fn"].support) if name in inputs else []
                found["others"][name] = (total, *bounds)
        return found

    data = [np.asarray(call.arguments[key].value).view() for key in traced]
    with float64(call):
        program, found = trace(densities, _placeholders(call, shapes), data)
    order = list(call.sites)
    return program, {k: {n: v[n] for n in order if n in v} for k, v in found.items()}, facts


def _choose(
    call: Call, found: dict, facts: dict, depends: dict[int, Dependence], excluded: Mapping
) -> tuple[dict[str, str], tuple[str, ...]]:
    """The reason for each latent site, and the largest set of sites that do not clash."""
    latent = call.named("latent")
    against: dict[str, str] = {}
    for name in latent:
        if name in found["others"]:
            against[name] = excluded.get(name) or f"its {facts['type'][name]} prior is not Gaussian"
    for name, variables in found["others"].items():
        what = "factor" if call.sites[name].kind == "factor" else f"{facts['type'][name]} site"
        for variable in variables:
            for read in depends[variable].reads:
                op = depends[variable].clashes.get(frozenset([read]))
                how = f" through {op.describe()}" if op and what == "factor" else ""
                against.setdefault(
                    read, f"it enters the {what} {name!r}{how}, which is not Gaussian"
                )
    pairs: dict[frozenset[str], str] = {}
    for name, rows in found["rows"].items():
        for read in depends[rows.scale].reads:
            against.setdefault(read, f"the scale of {name!r} depends on {read!r}")
        for sites, op in depends[rows.residual].clashes.items():
            names = " and ".join(map(repr, sorted(sites)))
            why = (
                f"the mean of {name!r} is not linear in {names}: it passes through {op.describe()}"
            )
            if len(sites) == 1:
                against.setdefault(*sites, why)
            else:
                pairs.setdefault(sites, why)
        for read in depends[rows.extra].reads:
            against.setdefault(read, f"the normalising constant of {name!r} depends on {read!r}")

    pairs = {sites: why for sites, why in pairs.items() if sites.isdisjoint(against)}
    if pairs:
        import networkx as nx

        clashes = nx.Graph(sorted(map(sorted, pairs)))
        for component in nx.connected_components(clashes):
            compatible = nx.complement(nx.Graph(clashes.edges(sorted(component))))
            nx.set_node_attributes(
                compatible, {n: prod(facts["shapes"][n]) for n in component}, "n"
            )
            kept = set(nx.max_weight_clique(compatible, "n")[0])
            for name in component - kept:
                against[name] = next(why for sites, why in pairs.items() if name in sites)
    reasons = {
        name: against.get(name, "Gaussian, and linear wherever it is used") for name in latent
    }
    return reasons, tuple(name for name in latent if name not in against)


def _conjugate_noise(
    program: Program, found: dict, facts: dict, depends: dict, latent: tuple, block: tuple
) -> Noise | None:
    """The normal-inverse-gamma pattern: every scale is proportional to the noise sd."""
    rest = [name for name in latent if name not in block]
    if len(rest) != 1 or rest[0] not in found["noise"]:
        return None
    name = rest[0]
    noise = Noise(name, facts["sign"][name], found["noise"][name])
    elsewhere = [v for other, vs in found["others"].items() if other != name for v in vs]
    if any(depends[v].reads for v in (*elsewhere, *noise.prior)):
        return None
    power = degrees(program, latent.index(name))
    for rows in found["rows"].values():
        if (power[rows.residual], power[rows.scale], power[rows.extra]) != (0, noise.sign / 2, 0):
            return None
    if prod(facts["shapes"][name]) > 1 and not _separate(program, found, facts, depends, noise):
        return None
    return noise


def _separate(program: Program, found: dict, facts: dict, depends: dict, noise: Noise) -> bool:
    """Whether each row follows one entry of a vector of variances, and the residuals none."""
    rows = found["rows"].values()
    scales = program.only(r.scale for r in rows)
    free = not any(noise.name in depends[v].reads for r in rows for v in (r.residual, r.extra))
    return free and noise_groups(scales, facts["shapes"], noise.name, noise.sign) is not None


def noise_groups(
    scales: Program, shapes: Mapping[str, tuple[int, ...]], name: str, sign: float, *data: Any
) -> list[np.ndarray] | None:
    """For each entry of some scales, the entry of the noise site that it follows, if just one.

    The scales are already proved to be algebraic and homogeneous, so one irregular point tells.
    """
    codes = np.log(np.arange(prod(shapes[name])) + np.pi)

    def at(sds: np.ndarray) -> list[np.ndarray]:
        value = (sds ** (2 * sign)).reshape(shapes[name])
        return scales(*(value if n == name else np.zeros(()) for n in shapes), *data)

    found = []
    for probed, unit in zip(at(codes), at(np.ones_like(codes)), strict=True):
        ratio = np.nan_to_num(probed / unit, nan=codes[0])
        group = np.minimum(np.searchsorted(codes, ratio * (1 - 1e-12)), len(codes) - 1)
        if not np.allclose(codes[group], ratio, rtol=1e-12, atol=0):
            return None
        found.append(np.asarray(group))
    return found


def read_values(
    call: Call, block: Mapping[str, tuple[int, ...]], pick: Callable[[dict], list[Any]]
) -> tuple[Program, dict[str, tuple[int, ...]]]:
    """The program from coordinates to what `pick` takes out of a trace, and its inputs' shapes."""
    shapes = {name: block.get(name, call.sites[name].shape) for name in call.named("latent")}
    subspace = [name for name in block if call.sites[name].coordinates is not None]

    def picked(values: list[Any]) -> list[Any]:
        return pick(call.trace(substitutes(dict(zip(shapes, values, strict=True)), subspace)))

    with float64(call):
        return trace(picked, _placeholders(call, shapes))[0], shapes


def _placeholders(call: Call, shapes: Mapping[str, tuple[int, ...]]) -> list[Any]:
    dtypes = {name: np.int64 if call.sites[name].discrete else np.float64 for name in shapes}
    return [jax.ShapeDtypeStruct(shape, dtypes[name]) for name, shape in shapes.items()]
