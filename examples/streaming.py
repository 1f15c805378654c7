"""Forecast a station's temperature a day ahead, learning as the days arrive. (Data: NOAA.)"""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd

from ppl_inference import exact
from ppl_models import linear_regression

folder = Path(__file__).parent / "data" / "us_weather_2025"
readings = pd.read_csv(folder / "signals.csv", index_col=0).dropna(axis="columns")
stations = pd.read_csv(folder / "nodes.csv", index_col=0).loc[readings.columns]


def nearest(lat: float, lon: float) -> str:
    return np.hypot(stations["lat"] - lat, stations["lon"] - lon).idxmin()


# Weather comes from the west: today in Illinois and in Nebraska helps with tomorrow in Ohio.
target = nearest(40, -83)
today = readings[[target, nearest(40, -89), nearest(41, -99)]].iloc[:-1]
tomorrow = readings[target].to_numpy()[1:]

post, errors, inside = exact(linear_regression, today[:30], tomorrow[:30]), [], []
for day in range(30, len(today)):
    forecast = post.predict(today.iloc[day])
    low, high = forecast.interval(0.9)["y"][:, 0]
    errors.append(forecast.mean["y"][0] - tomorrow[day])
    inside.append(low < tomorrow[day] < high)
    post = post.forget(0.98).update(today.iloc[day], tomorrow[day])

print(f"Mean absolute error: {np.abs(errors).mean():.2f} °C")
print(f"Repeating today's:   {np.abs(today[target] - tomorrow)[30:].mean():.2f} °C")
print(f"Inside the 90% interval: {np.mean(inside):.0%}")
print(f"State to keep across a restart: {len(pickle.dumps(post)):,} bytes")
