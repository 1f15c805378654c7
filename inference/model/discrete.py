"""Sum discrete latent sites out with funsor, as NumPyro's NUTS does, and draw them afterwards."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro
from jax.tree import leaves
from numpyro import handlers
from numpyro.primitives import Messenger

from ..tracing.affinity import dependence
from ..tracing.compiled import compile_with_data
from ..tracing.program import evaluate, trace
from .call import Call, float64, messages
from .hiding import run_without
from .replay import Draws


def discrete_sites(call: Call) -> list[str]:
    return [name for name in call.named("latent") if call.sites[name].discrete]


def summed_out(call: Call) -> Call:
    """The model of the continuous latent sites alone, with a factor for their whole density."""
    if not (names := discrete_sites(call)):
        return call
    _require_listed(call, names)
    _require_separable(call, names)
    if len(names) == len(call.named("latent")):
        raise ValueError(
            f"every latent site is discrete, as {names[0]!r} is, so there is nothing for a sampler "
            "to move. Use numpyro.contrib.funsor.infer_discrete."
        )
    try:
        import numpyro.contrib.funsor  # noqa: F401
    except ImportError:
        raise ValueError(
            f"the latent site {names[0]!r} is discrete. Install funsor, which sums such sites out, "
            "or write the sum yourself with a Mixture distribution."
        ) from None
    _first_free_axis(call)  # it refuses an axis without a plate
    return Call(partial(_continuous_part, call), (), 0, {})


def can_be_drawn(call: Call) -> bool:
    """Whether `with_discrete_sites` works. NumPyro cannot draw them in a model with a scan."""
    return not any(site.get("_control_flow_done") for site in messages(call).values())


def with_discrete_sites(call: Call, chains: Draws, seed: int) -> dict[str, np.ndarray]:
    """Chains of the continuous sites, with a draw of the discrete ones given each of theirs."""
    from numpyro.contrib.funsor import infer_discrete

    names, axis = discrete_sites(call), _first_free_axis(call)
    shape = next(iter(chains.values())).shape[:2]

    def one(given: tuple[Draws, jax.Array]) -> dict[str, Any]:
        model = handlers.substitute(_enumerable(call), dict(given[0]))
        with handlers.block():
            sites = handlers.trace(infer_discrete(model, axis, rng_key=given[1])).get_trace()
        return {name: sites[name]["value"].reshape(call.sites[name].shape) for name in names}

    def every(draws: Draws, seed: jax.Array) -> dict[str, Any]:
        return jax.lax.map(one, (draws, jax.random.split(jax.random.key(seed), np.prod(shape))))

    draws = {name: np.concatenate(x) for name, x in chains.items()}
    with float64(call):
        found = compile_with_data(every, draws, 0, effort=1)(draws, int(seed))
    found = {name: x.reshape(shape + x.shape[1:]) for name, x in found.items()} | dict(chains)
    return {name: found[name] for name in call.named("latent")}


def _require_listed(call: Call, names: list[str]) -> None:
    """funsor sums over 0, 1, 2 and so on, whatever a site's own values are."""
    for name, site in messages(call).items():
        if name in names and not site["fn"].has_enumerate_support:
            raise ValueError(
                f"the latent site {name!r} is discrete, and its values cannot be listed to sum "
                "over them. Give it a Categorical prior, or pass its observed values."
            )

    def lowest() -> dict[str, Any]:
        sites = call.trace({})
        return {name: getattr(sites[name]["fn"].support, "lower_bound", 0) for name in names}

    with float64(call):
        bounds = evaluate(lowest)
    if shifted := [name for name in names if bounds[name].any()]:
        raise ValueError(
            f"the values of the discrete site {shifted[0]!r} do not start at 0, and NumPyro would "
            "sum over the wrong ones. Let it start at 0, and add the offset in the model."
        )


def _require_separable(call: Call, names: list[str]) -> None:
    """funsor sums each entry of a plate by itself, at one value of each continuous site."""
    plates: dict[str, set[str]] = {}

    def parts(*values: Any) -> dict[str, Any]:
        sites = call.trace(dict(zip(names, values, strict=True)))
        sites = {name: site for name, site in sites.items() if site["type"] == "sample"}
        for name, site in sites.items():
            plates[name] = {frame.name for frame in site["cond_indep_stack"] if frame.size > 1}
        moved = set(call.named("latent")) - set(names)
        return {
            name: (leaves(site["fn"]), leaves(site["fn"].support) if name in moved else [])
            for name, site in sites.items()
        }

    with float64(call):
        program, found = trace(parts, *(np.zeros(call.sites[n].shape, int) for n in names))
    depends = dependence(program, names)
    for name, (parameters, bounds) in found.items():
        if any(depends[v].reads for v in bounds):
            raise ValueError(
                f"the support of {name!r} depends on a discrete latent site, so that site cannot "
                "be summed out. Sample a value on a fixed support, and scale it in the model."
            )
        for read in sorted({read for v in parameters for read in depends[v].reads}):
            if outside := plates[read] - plates[name]:
                raise ValueError(
                    f"site {name!r} reads the discrete site {read!r} from outside its plate "
                    f"{min(outside)!r}, and NumPyro would sum over it wrongly. Put {name!r} in "
                    "that plate, with an inner plate for each entry's rows and NaN to fill them up."
                )


def summed_density(call: Call, values: Mapping[str, Any], change: Messenger | None = None) -> Any:
    """The log density at values of the continuous sites. `change` is a handler for the model."""
    from numpyro.contrib.funsor import enum, log_density

    axis = _first_free_axis(call)
    with handlers.block():
        return log_density(enum(_enumerable(call, change), axis), (), {}, values)[0]


def _continuous_part(call: Call) -> None:
    continuous = set(call.named("latent")) - set(discrete_sites(call))
    values = run_without(call, set(call.sites) - continuous, continuous)
    numpyro.factor("_summed_out", summed_density(call, values))


def _enumerable(call: Call, change: Messenger | None = None) -> Callable[[], Any]:
    from numpyro.contrib.funsor import config_enumerate

    def model() -> None:
        with change or nullcontext():
            call.run(enumerating=True)

    call.sites_with_nan  # noqa: B018  # it runs the model, which would upset funsor in mid-run
    return config_enumerate(handlers.seed(model, np.zeros(2, np.uint32)))


def _first_free_axis(call: Call) -> int:
    """To the left of every plate's. A batch axis without a plate would be summed over wrongly."""
    sites = [site for site in messages(call).values() if site["type"] == "sample"]
    axes = {site["name"]: {frame.dim for frame in site["cond_indep_stack"]} for site in sites}
    for site in sites:
        own = call.sites[site["name"]]
        batch = own.shape[
            bool(site.get("_control_flow_done")) : len(own.shape) - site["fn"].event_dim
        ]
        if any(n > 1 and axis not in axes[own.name] for axis, n in enumerate(batch, -len(batch))):
            raise ValueError(
                f"site {own.name!r} has an axis without a plate, and discrete latent sites can be "
                "summed out only if every axis has one. Add a numpyro.plate, or .to_event()."
            )
    return min((axis for found in axes.values() for axis in found if axis), default=0) - 1
