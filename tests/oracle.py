"""An independent answer for a linear-Gaussian model, from NumPyro's own log density."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.infer.util import constrain_fn, initialize_model, potential_energy


def by_autodiff(model, *args, **kwargs):
    """Means and covariances by site, and the evidence, from the Hessian of the log density."""
    args = [np.array(a) if isinstance(a, np.ndarray) else a for a in args]

    def seeded(*args, **kwargs):
        return handlers.seed(model, 0)(*args, **kwargs)

    def start(key):
        info = initialize_model(key, model, model_args=args, model_kwargs=kwargs)
        return info.param_info.z

    def solved(start):
        zero, unravel = ravel_pytree(start)

        def energy(z):
            return potential_energy(seeded, args, kwargs, unravel(z))

        def values(z):
            return constrain_fn(seeded, args, kwargs, unravel(z), return_deterministic=True)

        gradient, times_hessian = jax.linearize(jax.grad(energy), zero)
        hessian = jax.vmap(times_hessian)(jnp.eye(len(zero)))
        mode = -jnp.linalg.solve(hessian, gradient)
        return hessian, energy(mode), values(mode), jax.jacfwd(values)(mode)

    with jax.enable_x64(True):  # as one program, since JAX takes long to compile many small ones
        zeros = {k: np.zeros(x.shape) for k, x in jax.eval_shape(start, jax.random.key(0)).items()}
        program = jax.jit(solved).lower(zeros).compile({"xla_backend_optimization_level": 0})
        hessian, lowest, mean, maps = jax.tree.map(np.asarray, program(zeros))
    evidence = -lowest - np.linalg.slogdet(hessian / (2 * np.pi))[1] / 2
    maps = {site: m.reshape(-1, len(hessian)) for site, m in maps.items()}
    return mean, {s: m @ np.linalg.solve(hessian, m.T) for s, m in maps.items()}, evidence


def by_mpmath(prior_mean, prior_cov, design, noise_cov, y):
    """Mean, covariance and evidence of z ~ N(m, C), y ~ N(A z, S), at 60 digits."""
    with mp.workdps(60):
        m, C, A, S, y = (
            mp.matrix(np.asarray(x).tolist()) for x in (prior_mean, prior_cov, design, noise_cov, y)
        )
        total, gap = A * C * A.T + S, y - A * m
        inverse = total**-1
        gain = C * A.T * inverse
        evidence = -((gap.T * inverse * gap)[0] + mp.log(mp.det(2 * mp.pi * total))) / 2
        mean, cov = m + gain * gap, C - gain * A * C
        return (
            np.array(mean.tolist(), float).ravel(),
            np.array(cov.tolist(), float),
            float(evidence),
        )
