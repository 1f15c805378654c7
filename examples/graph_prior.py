"""Use a learned graph as the prior on station effects, and score it beside an independent prior.

The graph comes from the first half of 2025. The task is each station's December temperature,
given latitude, altitude, and readings from only a third of the stations.
"""

from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

from ppl_inference import fit, learn_graph
from ppl_models import GraphNormal, graph_factor_analysis

# NOAA GHCN-Daily; see SOURCE.txt in that folder.
DATA = Path(__file__).parent / "data" / "us_weather_2025"
readings = pd.read_csv(DATA / "signals.csv", index_col=0)
places = pd.read_csv(DATA / "nodes.csv", index_col=0).loc[readings.columns, ["lat", "altitude_m"]]
X = ((places - places.mean()) / places.std()).to_numpy()
december = readings.loc["2025-12-01":].mean().to_numpy()

laplacian = learn_graph(graph_factor_analysis, readings.loc[:"2025-06-30"]).laplacian
priors = {
    "graph": lambda scale: GraphNormal(laplacian, scale),
    "independent": lambda scale: dist.Normal(0, scale).expand([len(X)]).to_event(1),
}
known = np.random.default_rng(0).random(len(X)) < 1 / 3

for name, prior in priors.items():

    def model(y, prior=prior):
        level = numpyro.sample("level", dist.Normal(0, 20))
        slopes = numpyro.sample("slopes", dist.Normal(0, 10).expand([2]).to_event(1))
        effect = numpyro.sample("effect", prior(numpyro.sample("scale", dist.HalfNormal(3))))
        temperature = numpyro.deterministic("temperature", level + X @ slopes + effect)
        noise = numpyro.sample("noise", dist.HalfNormal(3))
        numpyro.sample("y", dist.Normal(temperature, noise), obs=y)

    post = fit(model, np.where(known, december, np.nan))
    error = np.sqrt(np.mean((post.mean["temperature"] - december)[~known] ** 2))
    print(f"{name} prior: error {error:.2f} °C on {np.sum(~known)} held-out stations")
