"""A model without its Gaussian block, for any gradient-based method, and the way back."""

from collections.abc import Callable, Mapping
from functools import wraps
from math import prod
from typing import Any

import jax
import numpy as np
import numpyro

from ..model.prepare import prepare
from ..model.replay import replay
from ..model.structure import read
from ..rows.collapsed import Collapsed
from ..rows.varying import VaryingReader
from ..samplers.marginal_model import marginal_model
from ..samplers.target import Target


def marginalize(model: Callable[..., Any]) -> Callable[..., None]:
    """A model with the same arguments, whose latent sites are those outside the Gaussian block.

    Give it to `MCMC` or `SVI`, and their samples to `recover`. The integral is taken in float64
    whatever JAX's precision is.
    """

    @wraps(model)
    def marginal(*args: Any, **kwargs: Any) -> None:
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((args, kwargs))):
            raise TypeError(
                "a marginalized model compresses its data once, so it cannot take them as traced "
                "values. Leave jit_model_args off, or bind the data with functools.partial."
            )
        with jax.core.eval_context():
            if target := _target(model, args, kwargs):
                target.check_plan_uphill()
        if target is None:
            model(*args, **kwargs)
        else:
            marginal_model(target.collapsed)

    marginal.original = model  # type: ignore[attr-defined]
    return marginal


def recover(
    model: Callable[..., Any], samples: Any, /, *args: Any, seed: int = 0, **kwargs: Any
) -> dict[str, np.ndarray]:
    """Every site of the model: an exact draw of the block for each sample of the other sites.

    Args:
        model: the original model, or the one from `marginalize`.
        samples: an `MCMC` that has run, or a dict of arrays with any leading axes, which are kept.
    """
    model = getattr(model, "original", model)
    samples = samples.get_samples() if isinstance(samples, numpyro.infer.MCMC) else samples
    target = _target(model, args, kwargs)
    call = prepare(model, args, kwargs) if target is None else target.collapsed.analysis.call
    values, leading = {}, set()
    for name in call.named("latent") if target is None else target.collapsed.sampled:
        if name not in samples:
            raise ValueError(f"samples lacks the site {name!r}; it has {list(samples)}.")
        array, shape = np.asarray(samples[name], np.float64), call.sites[name].shape
        lead = array.shape[: max(array.ndim - len(shape), 0)]
        leading.add(lead)
        if array.shape != lead + shape or len(leading) > 1:
            raise ValueError(
                f"samples[{name!r}] has shape {array.shape}; wanted the other sites' leading axes, "
                f"then {shape}."
            )
        values[name] = array.reshape(prod(lead), *shape)
    if not values:
        raise ValueError("this model has no sampled site to recover from; use exact().sample(n).")
    if target is not None:
        target.check_plan_among(target.unconstrained(values))
        values |= target.block_given(values, np.random.default_rng(seed))
    values |= replay(call, values)
    return {name: x.reshape(lead + x.shape[1:]) for name, x in values.items()}


def _target(model: Callable[..., Any], args: tuple, kwargs: Mapping[str, Any]) -> Target | None:
    analysis = read(prepare(model, args, kwargs))
    return Target(Collapsed(VaryingReader(analysis))) if analysis.block else None
