"""Temperature by latitude and altitude, with crossed station and day effects. (Data: NOAA.)"""

from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

from ppl_inference import fit

folder = Path(__file__).parent / "data" / "us_weather_2025"
july = pd.read_csv(folder / "signals.csv", index_col=0).loc["2025-07-01":"2025-07-31"]
stations = pd.read_csv(folder / "nodes.csv", index_col=0).loc[july.columns]
places = pd.DataFrame(
    {"degrees north": stations["lat"] - 40, "km up": stations["altitude_m"] / 1e3}
)


def model(places: np.ndarray, temperature: np.ndarray) -> None:
    days, count = temperature.shape
    level = numpyro.sample("level", dist.Normal(20, 20))
    slope = numpyro.sample("slope", dist.Normal(0, 10).expand([places.shape[1]]))
    station_sd, day_sd, noise = (
        numpyro.sample(name, dist.HalfNormal(5)) for name in ("station_sd", "day_sd", "noise")
    )
    with numpyro.plate("stations", count):
        station = numpyro.sample("station", dist.Normal(level + places @ slope, station_sd))
    with numpyro.plate("days", days):
        day = numpyro.sample("day", dist.Normal(0, day_sd))
    numpyro.sample("y", dist.Normal(station + day[:, None], noise), obs=temperature)


post = fit(model, places, july.to_numpy())  # a gap in the readings is a missing observation
print(post.method)
print(post.structure)
print(post.summary().filter(regex="level|slope|_sd|noise", axis="index"))
