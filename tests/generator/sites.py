"""Sites of every family, under plates and handlers, and inside NumPyro's `scan` and `cond`."""

from contextlib import ExitStack, contextmanager, nullcontext

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import lax
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.distributions import constraints, transforms
from numpyro.infer.reparam import LocScaleReparam, TransformReparam
from scipy import sparse

from ppl_models import GraphNormal

from .expressions import linear, mean, numbers, scale

SIZE = 3  # of a multivariate event
PATH = np.array([[0.0, 1, 0], [1, 0, 1], [0, 1, 0]])


def _multivariate(c, batch):
    own = batch if c.chance(0.3) else ()
    matrix, sd = c.covariance(SIZE, *own), scale(c)
    form = c.named(
        {
            "covariance": lambda: {"covariance_matrix": matrix * sd**2},
            "precision matrix": lambda: {"precision_matrix": matrix / sd**2},
            "scale_tril": lambda: {"scale_tril": np.linalg.cholesky(matrix) * sd},
            "kernel": lambda: {"covariance_matrix": _kernel(c) * sd**2},
        }
    )
    return dist.MultivariateNormal(mean(c, *batch, SIZE), **form())


def _kernel(c):
    x = numbers(c, SIZE)
    return jnp.exp(-((x[:, None] - x) ** 2)) + np.eye(SIZE) / 2


def _low_rank(c, batch):
    sd = scale(c)
    return dist.LowRankMultivariateNormal(
        mean(c, *batch, SIZE), numbers(c, SIZE, 2) * sd, c.weights(SIZE) * sd**2
    )


def _car(c, batch):
    is_sparse = c.chance(0.5)
    return dist.CAR(
        mean(c, *batch, SIZE),
        0.9 * jnp.tanh(numbers(c)),
        scale(c) ** -2,
        sparse.csr_matrix(PATH) if is_sparse else PATH,
        is_sparse=is_sparse,
    )


def _normal(c, batch):
    return dist.Normal(mean(c, *batch[c.among(0, 0, 1) :]), scale(c, *batch))


# An entry makes a distribution from the choices `c` and a batch shape. It takes `mean` for what may
# be affine in the block, `scale` for what is positive, and `numbers` for the rest. A new entry
# changes the model that each seed gives, and so the counts in docs/benchmarks.md.
GAUSSIAN = {
    "MultivariateNormal": _multivariate,
    "LowRankMultivariateNormal": _low_rank,
    "GaussianRandomWalk": lambda c, batch: dist.GaussianRandomWalk(scale(c, *batch), SIZE),
    "CAR": _car,
}
LATENT = GAUSSIAN | {
    "ZeroSumNormal": lambda c, batch: dist.ZeroSumNormal(scale(c), c.among((3,), (2, 3))),
    "GraphNormal": lambda c, batch: GraphNormal(
        PATH * c.weights(), scale(c), c.among(mean, numbers)(c, SIZE)
    ),
}
OBSERVED = GAUSSIAN | {
    "observed LogNormal": lambda c, batch: dist.LogNormal(mean(c, *batch), scale(c, *batch)),
}
POSITIVE = {
    "HalfNormal": lambda: dist.HalfNormal(1.5),
    "Gamma": lambda: dist.Gamma(3.0, 2.0),
    "LogNormal": lambda: dist.LogNormal(0.0, 0.5),
    "InverseGamma": lambda: dist.InverseGamma(3.0, 2.0),
    "Uniform": lambda: dist.Uniform(0.3, 2.0),
    "Beta": lambda: dist.Beta(3.0, 2.0),
    "Dirichlet": lambda: dist.Dirichlet(np.full(3, 3.0)),
}
REAL = {
    "Laplace": lambda c: dist.Laplace(numbers(c), 1.0),
    "StudentT": lambda c: dist.StudentT(4.0, numbers(c), 1.0),
    "bounded by a site": lambda c: dist.Uniform(-1.0, c.positive[0][0]),
}


@contextmanager
def _handled(c, batch, *, mask):
    """Some handlers, for a site with this batch shape."""
    with ExitStack() as stack:
        if c.maybe("scope", 0.08):
            stack.enter_context(handlers.scope(prefix="part"))
        if c.maybe("scale", 0.15):
            larger = c.maybe("larger scale", 0.25)
            shape = (2, *batch) if larger else c.among((), batch, batch[-1:])
            stack.enter_context(handlers.scale(scale=c.weights(*shape)))
        if c.maybe("mask", mask):
            flags = c.among(c.chance(0.7), c.flags(*batch), c.flags(*batch[-1:]))
            stack.enter_context(handlers.mask(mask=flags))
        yield


def _sample(c, name, fn, batch, *, mask, **options):
    """A site whose batch shape comes from plates, from `expand` or from `to_event`."""
    layout = c.named({name: name for name in ["plates", "expand", "to_event"]}) if batch else None
    if layout == "plates" and 0 in batch:  # NumPyro has no empty plate
        layout = "expand"
    if layout in ("expand", "to_event"):
        fn = fn.expand(batch)
    if layout and c.maybe("masked distribution", mask / 2):
        fn = fn.mask(c.flags(*batch))
    if layout == "to_event" and "obs_mask" not in options:
        fn, batch = fn.to_event(1), batch[:-1]
    with _handled(c, batch, mask=mask), ExitStack() as stack:
        for axis, size in enumerate(batch if layout == "plates" else ()):
            stack.enter_context(numpyro.plate(f"{name}_{axis}", size, dim=axis - len(batch)))
        return numpyro.sample(name, fn, **options)


def other_latent(c):
    """A site that is not Gaussian."""
    name, batch = c.name("s"), c.among((), (), (2,))
    if c.positive and c.chance(0.6):
        value = jnp.ravel(_sample(c, name, c.named(REAL)(c), batch, mask=0))
    else:
        value = jnp.ravel(_sample(c, name, c.named(POSITIVE)(), batch, mask=0))
        c.positive.append(value)
    c.real.append(value)


def noise(c):
    a, b = 3 + c.weights(), c.weights() * 3
    if c.maybe("Gamma precision", 0.4):
        c.variance = 1 / numpyro.sample("noise", dist.Gamma(a, b))
    else:
        c.variance = numpyro.sample("noise", dist.InverseGamma(a, b))


def outputs_with_their_own_noise(c, x):
    """A regression with one conjugate variance for each of two outputs."""
    sd = jnp.sqrt(numpyro.sample("noise", dist.InverseGamma(3 + c.weights(2), c.weights(2))))
    w = numpyro.sample("w", dist.Normal(c.data(x.shape[1], 2), sd * c.weights(x.shape[1], 1)))
    columns = c.among([0, 1], [1, 0], [1, 1, 0])
    shape = (len(x), len(columns))
    fn = dist.Normal(
        (x @ w)[:, columns], sd[np.array(columns)] * c.weights(*shape[c.integer(0, 2) :])
    )
    _sample(c, "y", fn, shape, mask=0.2, obs=c.data(*shape))


def latent(c):
    """A Gaussian or flat site."""
    name, plain = c.name("z"), c.chance(0.6)
    batch = c.among((), (1,), (3,), (4,), (2, 2)) if plain else c.among((), (), (2,))
    if c.maybe("flat", 0.06):
        fn = c.among(dist.ImproperUniform(constraints.real, (), ()), dist.Normal().mask(False))
        value = _sample(c, name, fn, batch, mask=0)
        _anchor(c, value)
    elif not plain:
        value = _sample(c, name, c.named(LATENT)(c, batch), batch, mask=0)
    else:
        value = c.named(NORMAL_SITES)(c, name, batch)
    c.gaussian.append(jnp.ravel(value))


def _anchor(c, value):
    """Observe every entry, so that a flat prior leaves the posterior proper."""
    numpyro.sample(c.name("anchor"), dist.Normal(value, scale(c)), obs=c.data(*jnp.shape(value)))


def _plain(c, name, batch):
    return _sample(c, name, _normal(c, batch), batch, mask=0)


def _partly_flat(c, name, batch):
    value = _sample(c, name, _normal(c, batch), batch, mask=0.9)
    _anchor(c, value)
    return value


def _given(handler):
    def site(c, name, batch):
        with handler(data={name: c.data(*batch)}):
            value = numpyro.sample(name, _normal(c, batch).expand(batch))
        return value + numpyro.sample(c.name("z"), dist.Normal(0, scale(c)))

    return site


def _decentred(c, name, batch):
    with handlers.reparam(config={name: LocScaleReparam(c.among(0.0, 0.0, 0.4))}):
        return _plain(c, name, batch)


def _transformed(c, name, batch):
    affine = transforms.AffineTransform(mean(c, *batch), c.weights(*batch))
    fn = dist.TransformedDistribution(dist.Normal(0, scale(c)).expand(batch), affine)
    with handlers.reparam(config={name: TransformReparam()}):
        return numpyro.sample(name, fn)


def _in_cond(c, name, batch):
    first, second = (dist.Normal(mean(c, *batch), scale(c) * np.ones(batch)) for _ in range(2))
    branches = (lambda _, fn=fn: numpyro.sample(name, fn) for fn in (first, second))
    return cond(c.flags(), *branches, None)


NORMAL_SITES = {
    "Normal": _plain,
    "non-centred": lambda c, name, batch: _plain(c, name, batch) * scale(c) + mean(c, *batch),
    "sample_shape": lambda c, name, batch: numpyro.sample(name, _normal(c, ()), sample_shape=batch),
    "partly flat": _partly_flat,
    "condition": _given(handlers.condition),
    "substitute": _given(handlers.substitute),
    "do": _given(handlers.do),
    "LocScaleReparam": _decentred,
    "TransformReparam": _transformed,
    "site in cond": _in_cond,
}


def observed(c):
    name, plain = c.name("y"), c.chance(0.65)
    batch = c.among((), (1,), (5,), (20,), (3, 2), (9, 2), (0,)) if plain else c.among((), (3,))
    fn = _normal(c, batch) if plain else c.named(OBSERVED)(c, batch)
    values = c.data(*batch, *fn.event_shape)
    options = {"obs": np.exp(values) if isinstance(fn, dist.LogNormal) else values}
    if plain and 0 < values.size <= 6 and c.maybe("obs_mask", 0.2):
        value = _sample(c, name, fn, batch, mask=0, obs_mask=c.flags(*batch), **options)
        c.gaussian.append(jnp.ravel(value))
    elif plain and c.maybe("latent in the observation", 0.06):
        _sample(c, name, fn, batch, mask=0.15, obs=values - mean(c, *batch) * 0.3)
    elif c.maybe("shape from the observation", 0.15):
        with _handled(c, batch, mask=0.15):
            numpyro.sample(name, fn, **options)
    else:
        _sample(c, name, fn, batch, mask=0.15, **options)


def regression(c, x, group, y, present):
    """The site that observes the model's arguments."""
    centre = x @ mean(c, x.shape[1]) + mean(c, 3)[group]
    fn = dist.Normal(centre, scale(c, len(y)))
    _sample(c, "y", fn if present is None else fn.mask(present), y.shape, mask=0.1, obs=y)


def not_gaussian(c):
    """A term that reads no Gaussian site."""
    term = c.named(
        {
            "factor": lambda: numpyro.factor(c.name("f"), -jnp.sum(numbers(c, 2) ** 2)),
            "Poisson": lambda: numpyro.sample(
                c.name("n"), dist.Poisson(1 + numbers(c, 2) ** 2), obs=np.array([0, 3])
            ),
            "Normal without the block": lambda: numpyro.sample(
                c.name("n"), dist.Normal(numbers(c, 2), scale(c)), obs=c.data(2)
            ),
        }
    )
    with _handled(c, (), mask=0.1):
        term()


def deterministic(c):
    value = mean(c, *c.among((), (3,), (2, 2)))
    if c.maybe("nonlinear deterministic", 0.2):
        value = jnp.tanh(value)
    numpyro.deterministic(c.name("d"), value)


def series(c, y, present):
    """A state-space model in NumPyro's `scan`. It may observe the argument `y`."""
    z, seen = c.name("z"), c.name("y")
    lanes = c.among((), (), (2,))
    own = bool(lanes) or c.chance(0.5)
    length = c.among(0, 1, 3, 4) if own else len(y)
    if own:
        y, present = c.data(length, *lanes), None
    flags = c.flags(length, *lanes) if c.maybe("mask in scan", 0.2) else None
    weight = float(c.weights()) if c.maybe("scale in scan", 0.15) else None
    rate, step_sd, sd = jnp.tanh(numbers(c)), scale(c), scale(c)
    root = np.linalg.cholesky(c.covariance(2))
    joint = bool(lanes) and c.maybe("MultivariateNormal in scan", 0.4)
    plate = bool(lanes) and not joint and c.maybe("plate in scan", 0.5)
    latent_steps = 0 < length < 5 and c.maybe("latent in scan", 0.85)
    decentred = latent_steps and not joint and c.maybe("reparam in scan", 0.15)
    volatile = bool(c.real) and 0 < length < 5 and c.maybe("sampled site in scan", 0.25)
    inner, named = c.maybe("scan in scan", 0.15), c.maybe("deterministic in scan", 0.3)
    conditioned = length > 0 and c.maybe("condition on scan", 0.2)
    reverse = c.maybe("reverse scan", 0.3)
    if conditioned and reverse and present is not None:
        present = present[::-1]  # NumPyro reads conditioned values from the front even so

    def step(carry, given):
        (state, before), (value, known, flag, drift) = carry, given
        centre = rate * state - before / 4 + drift
        if inner:
            centre = lax.scan(lambda s, k: (s * k + 0.1, None), centre, np.array([0.9, -1.1]))[0]
        width = sd * numpyro.sample(f"{z}_s", dist.Gamma(3.0, 3.0)) if volatile else sd
        with ExitStack() as stack:
            if plate:
                stack.enter_context(numpyro.plate(f"{z}_lanes", 2))
            if decentred:
                stack.enter_context(handlers.reparam(config={z: LocScaleReparam(0)}))
            if joint and latent_steps:
                centre = numpyro.sample(
                    z, dist.MultivariateNormal(centre, scale_tril=root * step_sd)
                )
            elif latent_steps:
                centre = numpyro.sample(z, dist.Normal(centre, step_sd))
            if named:
                numpyro.deterministic(f"{z}_change", centre - state)
            if weight is not None:
                stack.enter_context(handlers.scale(scale=weight))
            if flag is not None:
                stack.enter_context(handlers.mask(mask=flag))
            fn = dist.Normal(centre, width)
            fn = fn if known is None else fn.mask(known)
            numpyro.sample(seen, fn, obs=None if conditioned else value)
        return (centre, state), centre

    first = jnp.asarray(mean(c, *lanes))
    given, history = (y, present, flags, numbers(c, length)), c.among(0, 1, 1, 2)
    outer = handlers.scale(scale=c.weights()) if c.maybe("scale on scan", 0.15) else nullcontext()
    conditions = {seen: jnp.asarray(y)} if conditioned else {}
    with outer, handlers.condition(data=conditions):
        start = (first, jnp.zeros(lanes))
        (last, _), states = scan(step, start, given, reverse=reverse, history=history)
    c.gaussian.append(linear(c, jnp.append(states, last)))
