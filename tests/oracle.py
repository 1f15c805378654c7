"""An independent answer for a linear-Gaussian model, from NumPyro's own log density."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import constrain_fn, initialize_model


def by_autodiff(model, *args, **kwargs):
    """Means and covariances by site, and the evidence, from the Hessian of the log density."""
    args = [np.array(a) if isinstance(a, np.ndarray) else a for a in args]
    with jax.enable_x64(True):
        info = initialize_model(jax.random.key(0), model, model_args=args, model_kwargs=kwargs)
        flat, unravel = ravel_pytree(info.param_info.z)
        zero = jnp.zeros_like(flat)

        def energy(z):
            return info.potential_fn(unravel(z))

        def values(z):
            return constrain_fn(model, args, kwargs, unravel(z), return_deterministic=True)

        hessian = np.asarray(jax.jit(jax.hessian(energy))(zero))
        mode = -np.linalg.solve(hessian, np.asarray(jax.jit(jax.grad(energy))(zero)))
        at_mode = jax.jit(lambda z: (energy(z), values(z), jax.jacfwd(values)(z)))
        lowest, mean, maps = jax.tree.map(np.asarray, at_mode(mode))
    evidence = -lowest - np.linalg.slogdet(hessian / (2 * np.pi))[1] / 2
    maps = {site: m.reshape(-1, len(mode)) for site, m in maps.items()}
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
