"""Compare what the package makes of a generated model with NumPyro's own density of it."""

import re
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from numpyro.infer.util import potential_energy
from scipy import stats

import ppl_inference
from ppl_inference import ImproperPosteriorError, NotConjugateError, exact, marginalize
from ppl_inference.linalg.cholesky import ByCholesky
from ppl_inference.linalg.qr import ByQR
from ppl_inference.linalg.sparse import BySparseLU
from ppl_inference.linalg.woodbury import ByWoodbury
from ppl_inference.model.prepare import prepare
from ppl_inference.model.replay import replay
from ppl_inference.model.self_check import SelfCheck
from ppl_inference.model.structure import read
from ppl_inference.rows.collapsed import Collapsed
from ppl_inference.rows.varying import VaryingReader
from ppl_inference.samplers.probes import marginal_probes
from ppl_inference.samplers.target import Target

from .density import QUICK_COMPILE, Density, NotQuadratic, Undetermined
from .models import generate

TOLERANCE = 1e-6  # in nats or the values' own units, which are near 1; the oracle keeps 1e-8 or so
STEP = 1e-5  # of a central difference, whose error is then near 1e-9 of the density
GRADIENT_TOLERANCE = 1e-4
GRADIENT_EVERY = 16  # of the seeds; compiling a gradient costs as much as several whole models
SELF_CHECK_EVERY = 4  # of the seeds with sampled sites; `exact` checks itself on every one
# JAX's own gradient of these is missing, or is not the derivative of their values.
NO_GRADIENT = {"apply at", "transposing broadcast", "two steps of CG"}
POINTS = 3  # at which a marginal density is compared
SELF_CHECK = "NumPyro's own density"  # in the error of the package's check of itself
_PACKAGE = str(Path(ppl_inference.__file__).parent)


class Outcome(NamedTuple):
    """`verdict` is right, refused, wrong or crashed; or void, if NumPyro has no answer either."""

    seed: int
    verdict: str
    reason: str
    features: tuple[str, ...]


class Mismatch(Exception):
    """The package and NumPyro differ."""


class NoBlock(Exception):
    """The package finds nothing to integrate out, and would leave the model to NumPyro."""


def judge(seed):
    model, arguments, numpyro_arguments = generate(seed)
    with jax.enable_x64(True):
        try:
            density = Density(model, numpyro_arguments)
        except Exception as error:  # whatever NumPyro raises on a model that it does not take
            return Outcome(seed, "void", f"NumPyro raises {_brief(error)}", ())
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        verdict, reason = _verdict(seed, model, arguments, density)
    return Outcome(seed, verdict, reason, tuple(density.features))


def _verdict(seed, model, arguments, density):
    try:
        return "right", _compare(seed, model, arguments, density)
    except Mismatch as error:
        return "wrong", str(error)
    except NotQuadratic as error:
        return "wrong", f"the density is not Gaussian in {error}"
    except Undetermined as error:
        return "void", str(error)
    except NoBlock:
        return "refused", "no Gaussian block"
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        if last.filename.startswith(_PACKAGE) and last.line.startswith("raise"):
            return "refused", _brief(error)
        with jax.enable_x64(True):
            try:
                density(np.zeros(density.size))
            except Exception as own:
                return "void", f"NumPyro raises {_brief(own)}"
        return "crashed", f"{_brief(error)} ({Path(last.filename).name}:{last.lineno})"


def _brief(error):
    """An error without its names and numbers, so that like ones can be counted together."""
    if SELF_CHECK in str(error):
        return "the self-check: the rows differ from NumPyro's own density"
    text = re.sub(r"'[^' ]*'|\S*\d\S*", "…", str(error).split("\n")[0])
    return f"{type(error).__name__}: {text[:90]}"


def _compare(seed, model, arguments, density):
    rng = np.random.default_rng([seed, 2])
    if "sampled" not in density.features:
        try:
            post = exact(model, *arguments)
        except NotConjugateError as error:
            bent = any(feature.startswith("bent") for feature in density.features)
            if SELF_CHECK in str(error) or ("known noise" in density.features and not bent):
                raise
        except ImproperPosteriorError:
            _require_improper(density, [name for name in density.shapes if name != "noise"])
            raise
        else:
            _compare_values(post.call, density, rng)
            _compare_closed_form(post, density, rng)
            _compare_factors(post.solution)
            return "conjugate noise" if post.solution.noise else "closed form"
    return _compare_sampled(seed, model, arguments, density, rng)


def _compare_values(call, density, rng):
    """The latent sites are NumPyro's, and so are the deterministic ones at a random point."""
    if set(call.named("latent")) != set(density.shapes):
        raise Mismatch(f"NumPyro's latent sites are {list(density.shapes)}")
    if density.deterministic:
        with jax.enable_x64(True):
            values = density(rng.uniform(-1, 1, density.size))[1]
        found = replay(call, {name: values[name][None] for name in density.shapes})
        for name in density.deterministic:
            _require_close(f"the value of {name}", found[name][0], values[name])


def _compare_sampled(seed, model, arguments, density, rng):
    analysis = read(prepare(model, arguments, {}))
    if not analysis.block:
        raise NoBlock
    if any(name.endswith("_unobserved") for name in analysis.structure.sampled_sites):
        raise Undetermined("NumPyro gives no density to a part of a sampled site")
    _compare_values(analysis.call, density, rng)
    target = Target(Collapsed(VaryingReader(analysis)))
    points = rng.uniform(-1.5, 1.5, (POINTS, target.k))
    values = _compare_marginal(target, density, points)
    if seed % SELF_CHECK_EVERY == 0 and values:
        draws = {name: x[None, None] for name, x in values.items()}
        probes = marginal_probes(target.collapsed, target, draws, seed)
        SelfCheck(analysis.call).require_read_right(probes)
    differentiable = target.k and NO_GRADIENT.isdisjoint(density.features)
    if seed % GRADIENT_EVERY == 0 and differentiable:
        _compare_marginalized(marginalize(model), arguments, target, density, points[0])
    return "marginal"


def _require_close(what, got, want, tolerance=TOLERANCE):
    same = np.shape(got) == np.shape(want)
    if not (same and np.allclose(got, want, tolerance, tolerance, equal_nan=True)):
        raise Mismatch(f"{what} is {np.ravel(got)[:4]}, and by NumPyro {np.ravel(want)[:4]}")


def _require_improper(density, block):
    with jax.enable_x64(True):
        try:
            density.integral(block, np.zeros(density.size))
        except Undetermined:
            return
    raise Mismatch("a proper posterior is called improper")


def _compare_closed_form(post, density, rng):
    point, block = np.zeros(density.size), tuple(post.solution.shapes)
    if post.solution.noise:
        # Given the noise, the covariance is linear in the variance: take it at the variance's mean.
        name, sign = post.solution.noise.name, post.solution.noise.sign
        mean, ratio = post.mean[name].ravel(), (post.mean[name] / post.std[name]).ravel() ** 2
        noise = (
            stats.invgamma(ratio + 2, scale=mean * (ratio + 1))
            if sign > 0
            else stats.gamma(ratio, scale=mean / ratio)
        )
        typical = np.log(mean if sign > 0 else mean * (ratio - 1) / ratio)
        for logs in [*rng.uniform(-1.5, 1.5, (POINTS - 1, len(mean))), typical]:
            point[density.places([name])] = logs
            with jax.enable_x64(True):
                wanted = density.integral(block, point)
            joint = post.log_evidence + (noise.logpdf(np.exp(logs)) + logs).sum()
            _require_close("the density of the noise", joint, wanted.log_value)
    else:
        with jax.enable_x64(True):
            wanted = density.integral(block, point)
        _require_close("the evidence", post.log_evidence, wanted.log_value)
    for name in (*block, *density.deterministic):
        if post.solution.marginal(name) is None:  # its moments come from draws
            continue
        if name not in wanted.mean:
            raise Mismatch(f"{name} is not affine")
        used = wanted.used[name]
        cov = wanted.cov[name][np.ix_(used, used)]
        _require_close(
            f"the mean of {name}", post.mean[name].ravel()[used], wanted.mean[name][used]
        )
        _require_close(f"the covariance of {name}", post.cov(name)[np.ix_(used, used)], cov)
        _require_close(f"the variance of {name}", post.std[name].ravel()[used] ** 2, np.diag(cov))


class _NoNoise:
    """In place of a random generator, it makes a Gaussian draw the mean."""

    standard_normal = staticmethod(np.zeros)


def _other_plans(system):
    """The plans that a larger model of the same form could get. A small one always gets QR."""
    if system.zero_sum is not None:
        return []
    plans, woodbury = [BySparseLU(system), ByQR(system)], ByWoodbury(system)
    if system.is_constant:
        few = 0 < sum(block.shape[0] for block in system.data) < system.size
        return [*plans, *[woodbury] * (few and woodbury.constant_prior is not None)]
    suits = 0 < system.height - system.size < system.size and woodbury.own_rows is not None
    return [*plans, ByCholesky(system), *[woodbury] * suits]


def _compare_factors(solution):
    """Each plan's factor with the one that has been compared with NumPyro."""
    chosen, identity = solution.gaussian, np.eye(solution.size)
    for plan in _other_plans(solution.system(solution.data.origin)):
        factor = plan.factor()
        _require_close(f"the mean by {plan.name}", factor.mean, chosen.mean)
        _require_close(f"the covariance by {plan.name}", factor.cov(identity), chosen.cov(identity))
        _require_close(f"the determinant by {plan.name}", factor.log_det, chosen.log_det)


def _whole(target, density, point):
    whole = np.zeros(density.size)
    whole[density.places(target.collapsed.sampled)] = point
    return whole


def _compare_marginal(target, density, points):
    """Returns the values of the sites at the point of highest density, if any point has one."""
    block = target.collapsed.analysis.block
    collapsed, chosen, by_plan = target.collapsed, target.collapsed.plan, []
    phis = [phi for phi in map(target.coefficients_at, points) if np.isfinite(phi).all()]
    others = [p for p in _other_plans(chosen.system) if not any(map(p.loses_digits, phis))]
    for plan in others:
        collapsed.plan = plan
        by_plan.append((plan.name, *next(target.batches(points, _NoNoise()))))
    collapsed.plan = chosen
    own_logs, own = next(target.batches(points, _NoNoise()))
    by_plan.append((chosen.name, own_logs, own))
    for number, point in enumerate(points):
        with jax.enable_x64(True):
            wanted = density.integral(block, _whole(target, density, point))
        for plan, logs, values in by_plan:
            _require_close(f"the marginal density by {plan}", logs[number], wanted.log_value)
            for name in values if np.isfinite(wanted.log_value) else ():
                used = wanted.used[name]
                got = values[name][number].ravel()[used]
                _require_close(f"the mean of {name} by {plan}", got, wanted.mean[name][used])
    return {name: x[own_logs.argmax()] for name, x in own.items() if np.isfinite(own_logs.max())}


def _compare_marginalized(marginal, arguments, target, density, point):
    """The JAX form of the marginal density, and its gradient, against the NumPy form."""

    def log_density(whole):
        free = density.by_site(whole)
        free = {name: free[name] for name in target.collapsed.sampled}
        return -potential_energy(marginal, arguments, {}, free)

    whole = _whole(target, density, point)
    with jax.enable_x64(True):
        both = jax.jit(jax.value_and_grad(log_density), compiler_options=QUICK_COMPILE)
        value, gradient = map(np.asarray, both(whole))
    steps = STEP * np.eye(target.k)
    centre, up, down = (target.density(point + shift) for shift in (steps[:1] * 0, steps, -steps))
    _require_close("the density of the marginalized model", value, centre[0])
    if np.isfinite(gradient).all():  # under `where`, JAX's own gradient may be NaN
        gradient = gradient[density.places(target.collapsed.sampled)]
        _require_close("its gradient", gradient, (up - down) / (2 * STEP), GRADIENT_TOLERANCE)
