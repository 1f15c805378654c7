"""Which latent sites can be solved exactly, and why the others cannot."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import ImproperPosteriorError
from ..gaussian.base import SingularError
from . import families
from .affinity import Dependence, degrees, dependence
from .arguments import Key
from .call import Call, float64
from .families import Rows
from .missing import unwrap
from .prepare import prepare
from .program import Program, trace

COORDINATE_LIMIT = 5_000_000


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
    size = sum(prod(call.sites[name].shape) for name in call.named("latent"))
    if size > COORDINATE_LIMIT:
        raise ValueError(
            f"the latent sites have {size:,} entries, past the limit of {COORDINATE_LIMIT:,}. Use "
            "fewer."
        )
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

    def densities(sites: dict, inputs: dict) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {"rows": {}, "others": {}, "embedded": {}, "noise": {}}
        for name, site in sites.items():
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

    program, found = _run(call, shapes, subspace, traced, densities)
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
                against.setdefault(min(sites), why)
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
        with np.errstate(invalid="ignore"):
            ratio = np.nan_to_num(probed / unit, nan=codes[0])
        group = np.minimum(np.searchsorted(codes, ratio * (1 - 1e-12)), len(codes) - 1)
        if not np.allclose(codes[group], ratio, rtol=1e-12, atol=0):
            return None
        found.append(np.asarray(group))
    return found


def read_values(
    call: Call,
    block: Mapping[str, tuple[int, ...]],
    pick: Callable[[dict], Any],
    traced: tuple[Key, ...] = (),
) -> tuple[Program, dict[str, tuple[int, ...]]]:
    """The program from coordinates to what `pick` takes out of a trace, and its inputs' shapes."""
    shapes = {name: block.get(name, call.sites[name].shape) for name in call.named("latent")}
    subspace = [name for name in block if call.sites[name].coordinates is not None]
    return _run(call, shapes, subspace, traced, lambda sites, _: pick(sites))[0], shapes


def _run(
    call: Call,
    shapes: Mapping[str, tuple[int, ...]],
    subspace: Container[str],
    traced: tuple[Key, ...],
    pick: Callable[[dict, dict], Any],
) -> tuple[Program, Any]:
    """Trace `pick(sites, coordinates)`, with the coordinates and `traced` arguments for inputs."""

    def picked(values: list[Any], data: list[Any]) -> Any:
        inputs = dict(zip(shapes, values, strict=True))
        bound = call.with_values(dict(zip(traced, data, strict=True)))
        embedded = {
            n: partial(families.embed, coordinates=x) for n, x in inputs.items() if n in subspace
        }
        return pick(bound.trace(inputs | embedded), inputs)

    dtypes = {name: np.int64 if call.sites[name].discrete else np.float64 for name in shapes}
    values = [jax.ShapeDtypeStruct(shape, dtypes[name]) for name, shape in shapes.items()]
    with float64(call):
        return trace(
            picked, values, [np.asarray(call.arguments[key].value).view() for key in traced]
        )


def zero_sum_groups(reading: Reading) -> np.ndarray | None:
    """For each coordinate, the group in which it must sum to zero, or -1."""
    if not reading.zero_sum:
        return None
    parts, used = [], 0
    for name in reading.block:
        own = reading.zero_sum.get(name)
        parts.append(np.full(prod(reading.shapes[name]), -1) if own is None else own + used)
        used = max(used, parts[-1].max(initial=-1) + 1)
    return np.concatenate(parts)


def coordinate_name(call: Call, shapes: Mapping[str, tuple[int, ...]], coordinate: int) -> str:
    """Such as w[income]."""
    for site, shape in shapes.items():
        if coordinate < prod(shape):
            if not shape or call.sites[site].coordinates is not None:
                return site
            places = zip(call.dims[site], np.unravel_index(coordinate, shape), strict=True)
            labels = [call.coords[dim][i] if dim in call.coords else i for dim, i in places]
            return f"{site}[{', '.join(map(str, labels))}]"
        coordinate -= prod(shape)
    raise IndexError(coordinate)


def improper(
    call: Call, shapes: Mapping[str, tuple[int, ...]], error: SingularError
) -> ImproperPosteriorError:
    """The error that names an undetermined direction."""
    weights = np.abs(error.direction)
    names = list(shapes)  # where outputs share a factor, the direction is that of any one of them
    if len(weights) == sum(map(prod, shapes.values())):
        names = [
            coordinate_name(call, shapes, int(i))
            for i in np.flatnonzero(weights >= 1e-6 * weights.max())[:7]
        ]
    return ImproperPosteriorError(
        "the posterior is improper: neither a prior nor the data determine "
        f"{', '.join(names[:6]) + ', and more' * (len(names) > 6)}. Give a proper prior, drop a "
        "redundant column, or add rows. (A stream with flat priors may start from no rows.)"
    )
