"""Models of posteriordb and multilevel models, written as a user would write them."""

import json
import re

import jax.numpy as jnp
import networkx as nx
import numpy as np
import numpyro.distributions as dist
from numpyro import deterministic, plate, sample
from scipy import stats

from ppl_inference import fit
from ppl_models import GraphNormal

FLAT = dist.ImproperUniform(dist.constraints.real, (), ())
FLAT_POSITIVE = dist.ImproperUniform(dist.constraints.positive, (), ())


def regression(coefficients, noise):
    def model(X, y):
        beta = sample("beta", coefficients.expand([X.shape[1]]))
        sigma = sample("sigma", noise)
        sample("y", dist.Normal(X @ beta, sigma), obs=y)

    return model


def with_ones(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def ar(K, y):
    alpha = sample("alpha", dist.Normal(0, 10))
    beta = sample("beta", dist.Normal(0, 10).expand([K]))
    sigma = sample("sigma", dist.HalfCauchy(2.5))
    mean = alpha + sum(beta[k] * y[K - 1 - k : len(y) - 1 - k] for k in range(K))
    sample("y", dist.Normal(mean, sigma), obs=y[K:])


def diamonds(X, Y):
    b = sample("b", dist.Normal(0, 1).expand([X.shape[1] - 1]))
    intercept = sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    sample("Y", dist.Normal(intercept + (X - X.mean(0))[:, 1:] @ b, sigma), obs=Y)


def eight_schools(sigma, y):
    mu = sample("mu", dist.Normal(0, 5))
    tau = sample("tau", dist.HalfCauchy(5))
    with plate("school", len(y)):
        theta = deterministic("theta", mu + tau * sample("z", dist.Normal()))
        sample("y", dist.Normal(theta, sigma), obs=y)


def gaussian_process(x, y):
    rho = sample("rho", dist.Gamma(25, 4))
    alpha = sample("alpha", dist.HalfNormal(2))
    sigma = sample("sigma", dist.HalfNormal(1))
    kernel = alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2)) + 1e-10 * np.eye(len(x))
    f = jnp.linalg.cholesky(kernel) @ sample("z", dist.Normal().expand([len(x)]))
    sample("y", dist.Normal(f, jnp.sqrt(sigma)), obs=y)


def kilpisjarvi(x, y, pmualpha, psalpha, pmubeta, psbeta):
    alpha = sample("alpha", dist.Normal(pmualpha, psalpha))
    beta = sample("beta", dist.Normal(pmubeta, psbeta))
    sample("y", dist.Normal(alpha + beta * x, sample("sigma", FLAT_POSITIVE)), obs=y)


flat = regression(FLAT, FLAT_POSITIVE)
blr = regression(dist.Normal(0, 10), dist.HalfNormal(10))
POSTERIORDB = {
    "arK-arK": lambda d: (ar, int(d["K"]), d["y"]),
    "diamonds-diamonds": lambda d: (diamonds, d["X"], d["Y"]),
    "earnings-earn_height": lambda d: (flat, with_ones(d["height"]), d["earn"]),
    "earnings-logearn_interaction": lambda d: (
        flat,
        with_ones(d["height"], d["male"], d["height"] * d["male"]),
        np.log(d["earn"]),
    ),
    "eight_schools-eight_schools_noncentered": lambda d: (eight_schools, d["sigma"], d["y"]),
    "gp_pois_regr-gp_regr": lambda d: (gaussian_process, d["x"], d["y"]),
    "kidiq-kidscore_interaction": lambda d: (
        regression(FLAT, dist.HalfCauchy(2.5)),
        with_ones(d["mom_hs"], d["mom_iq"], d["mom_hs"] * d["mom_iq"]),
        d["kid_score"],
    ),
    "kilpisjarvi_mod-kilpisjarvi": lambda d: (
        kilpisjarvi,
        *(d[k] for k in ("x", "y", "pmualpha", "psalpha", "pmubeta", "psbeta")),
    ),
    "mesquite-logmesquite": lambda d: (
        flat,
        with_ones(
            *(np.log(d[k]) for k in ("diam1", "diam2", "canopy_height", "total_height", "density")),
            d["group"],
        ),
        np.log(d["weight"]),
    ),
    "nes2000-nes": lambda d: (
        flat,
        with_ones(
            d["real_ideo"],
            d["race_adj"],
            *(d["age_discrete"] == k for k in (2, 3, 4)),
            d["educ1"],
            d["gender"],
            d["income"],
        ),
        d["partyid7"],
    ),
    "sblrc-blr": lambda d: (blr, d["X"], d["y"]),
    "sblri-blr": lambda d: (blr, d["X"], d["y"]),
}


def posteriordb(folder):
    """The model and arguments of one folder of posteriordb."""
    data = json.loads((folder / "data.json").read_text())
    return POSTERIORDB[folder.name]({key: np.array(value, float) for key, value in data.items()})


def effects(name, size, centred):
    scale = sample(f"{name}_scale", dist.HalfNormal(2.0))
    if centred:
        return sample(name, dist.Normal(0, scale).expand([size]))
    return scale * sample(name, dist.Normal().expand([size]))


def multilevel(X, groups, y, centred):
    mean = X @ sample("beta", dist.Normal(0, 10).expand([X.shape[1]]))
    for name, index in groups.items():
        mean = mean + effects(name, int(index.max()) + 1, centred)[index]
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(5.0))), obs=y)


def varying_slopes(X, subject, y, centred):
    beta = sample("beta", dist.Normal(np.array([250.0, 0.0]), 100))
    root = sample("tau", dist.HalfNormal(50).expand([2]))[:, None] * sample(
        "L", dist.LKJCholesky(2, 2.0)
    )
    with plate("subject", int(subject.max()) + 1):
        if centred:
            u = sample("u", dist.MultivariateNormal(np.zeros(2), scale_tril=root))
        else:
            u = sample("u", dist.Normal().expand([2]).to_event(1)) @ root.T
    sample(
        "y",
        dist.Normal(((beta + u[subject]) * X).sum(1), sample("sigma", dist.HalfNormal(50))),
        obs=y,
    )


def smoother(graph, node, y, centred):
    scale = sample("scale", dist.HalfNormal(2.0))
    f = (
        sample("f", GraphNormal(graph, scale))
        if centred
        else scale * sample("f", GraphNormal(graph))
    )
    level = sample("level", dist.Normal(0, 10))
    sample("y", dist.Normal(level + f[node], sample("sigma", dist.HalfNormal(1.0))), obs=y)


def worst_gap(post, reference):
    """The largest gap to a reference mean or sd, in combined Monte Carlo standard errors."""
    table, gaps = post.summary(), []
    for name, wanted in reference["parameters"].items():
        found = table.loc[re.sub(r"\d+(?=])", lambda index: str(int(index[0]) - 1), name)]
        for moment in ("mean", "sd"):
            error = np.hypot(found[f"mcse_{moment}"], wanted[f"mcse_{moment}"])
            gaps.append(abs(found[moment] - wanted[moment]) / error)
    return max(gaps)


def _simulated_groups(rng):
    X, group = with_ones(rng.normal(size=40)), np.arange(40) % 8
    truth = {
        "beta": rng.normal(0, 10, 2),
        "u_scale": abs(rng.normal(0, 2)),
        "sigma": abs(rng.normal(0, 5)),
    }
    truth["u"] = rng.normal(0, truth["u_scale"], 8)
    y = rng.normal(X @ truth["beta"] + truth["u"][group], truth["sigma"])
    return truth, (multilevel, X, {"u": group}, y, True)


def _simulated_field(rng):
    laplacian = nx.laplacian_matrix(nx.grid_2d_graph(4, 5)).astype(float)
    values, axes = np.linalg.eigh(laplacian.toarray())
    truth = {"scale": abs(rng.normal(0, 2)), "level": rng.normal(0, 10), "sigma": abs(rng.normal())}
    truth["f"] = truth["scale"] * axes[:, 1:] @ rng.normal(0, values[1:] ** -0.5)
    node = np.arange(30) % 15 + 1  # five nodes are never observed, the first among them
    y = rng.normal(truth["level"] + truth["f"][node], truth["sigma"])
    return truth, (smoother, laplacian, node, y, True)


CALIBRATION = {"multilevel": _simulated_groups, "graph smoothing": _simulated_field}


def calibration(simulated, runs):
    """For each site's first entry, the p-value of its true value's rank being uniform."""
    rng, ranks = np.random.default_rng(0), {}
    for seed in range(runs):
        truth, call = simulated(rng)
        draws = fit(*call, seed=seed, draws=500).sample(199)
        for site, value in truth.items():
            ranks.setdefault(site, []).append((draws[site] < value).reshape(199, -1)[:, 0].sum())
    return {
        site: stats.chisquare(np.bincount(np.array(r) // 20, minlength=10)).pvalue
        for site, r in ranks.items()
    }
