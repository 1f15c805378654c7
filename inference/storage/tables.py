"""The frames, columns and labels of pandas, Polars and PyArrow, as simpler parts.

Those of pandas become NumPy arrays. The other two are Arrow already, and keep its stream format.
"""

import datetime as dt
import io
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

Parts = tuple[str, dict[str, Any]]


def taken_apart(value: Any) -> Parts | None:
    """A tag, and the keywords from which `BUILDERS[tag]` makes the value again."""
    library = type(value).__module__.partition(".")[0]
    if library == "pandas":
        pd = sys.modules[library]
        return _of_frame(value, pd) or _of_column(value, pd) or _of_scalar(value, pd)
    if library == "polars":
        return _of_polars(value, sys.modules[library])
    return _of_arrow(value, sys.modules[library]) if library == "pyarrow" else None


def of_times(items: list[Any]) -> Parts | None:
    """Objects of one type as a column, if they are times that agree in their zone and unit."""
    pd, first = sys.modules.get("pandas"), items[0]
    if pd and type(first) is pd.Timestamp and is_known_zone(first.tz):
        zone = first.tz
        if all(x.unit == first.unit and x.tz == zone for x in items):
            return "time objects", {"column": pd.DatetimeIndex(items).as_unit(first.unit).array}
    elif pd and type(first) is pd.Period and all(x.freq == first.freq for x in items):
        return "time objects", {"column": pd.PeriodIndex(items).array}
    return None


def zone_name(zone: dt.tzinfo) -> str | None:
    """The IANA name of a zone from zoneinfo or pytz."""
    return getattr(zone, "key", None) or getattr(zone, "zone", None)


def is_known_zone(zone: dt.tzinfo | None) -> bool:
    return zone is None or type(zone) is dt.timezone or zone_name(zone) is not None


def _of_frame(value: Any, pd: Any) -> Parts | None:
    if type(value) is pd.DataFrame:
        columns = [_values(column) for _, column in value.items()]
        labels = {"index": value.index, "names": value.columns, "attrs": value.attrs}
        return "frame", {"columns": columns} | labels
    if type(value) is pd.Series:
        labels = {"index": value.index, "name": value.name, "attrs": value.attrs}
        return "series", {"values": _values(value)} | labels
    if type(value) is pd.RangeIndex:
        span = range(value.start, value.stop, value.step)
        return "index", {"values": span, "name": value.name, "frequency": None}
    if type(value) is pd.MultiIndex:
        levels = {"levels": list(value.levels), "codes": [np.asarray(c) for c in value.codes]}
        return "multi-index", levels | {"names": list(value.names)}
    if isinstance(value, pd.Index):
        regular = isinstance(value, pd.DatetimeIndex | pd.TimedeltaIndex) and value.freq is not None
        named = regular and not getattr(value.freq, "holidays", None) and "<" not in value.freqstr
        frequency = value.freqstr if named else None
        return "index", {"values": _values(value), "name": value.name, "frequency": frequency}
    return None


def _values(column: Any) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _of_column(value: Any, pd: Any) -> Parts | None:
    kinds = pd.arrays
    if isinstance(value, pd.Categorical):
        codes = {"codes": np.asarray(value.codes), "categories": value.categories}
        return "categorical", codes | {"ordered": bool(value.ordered)}
    if isinstance(value, kinds.DatetimeArray) and value.tz is not None:
        utc = value.tz_convert(None).to_numpy()
        return ("times", {"utc": utc, "zone": value.tz}) if is_known_zone(value.tz) else None
    if isinstance(value, kinds.IntegerArray | kinds.FloatingArray | kinds.BooleanArray):
        plain = value.dtype.numpy_dtype
        return "nullable", {"values": value.to_numpy(plain, na_value=0), "missing": value.isna()}
    if isinstance(dtype := getattr(value, "dtype", None), pd.StringDtype):
        nan = dtype.na_value is not pd.NA
        return "text", {"items": value.to_numpy(object, na_value=None).tolist(), "nan": nan}
    if isinstance(value, kinds.PeriodArray):
        return "periods", {"ordinals": value.asi8, "frequency": value.freqstr}
    if isinstance(value, kinds.IntervalArray):
        return "intervals", {"left": value.left, "right": value.right, "closed": value.closed}
    if isinstance(value, kinds.SparseArray):
        return "sparse column", {"values": np.asarray(value), "fill": value.fill_value}
    if isinstance(value, kinds.ArrowExtensionArray):
        return "arrow column", {"values": value.__arrow_array__()}
    if isinstance(value, kinds.NumpyExtensionArray | kinds.DatetimeArray | kinds.TimedeltaArray):
        return "column", {"values": value.to_numpy()}
    return None


def _of_scalar(value: Any, pd: Any) -> Parts | None:
    if value is pd.NA or value is pd.NaT:
        return "missing", {"time": value is pd.NaT}
    if type(value) is pd.Timestamp and is_known_zone(value.tz):
        return "timestamp", {"utc": value.asm8, "zone": value.tz}
    if type(value) is pd.Timedelta:
        return "duration", {"value": value.asm8}
    if type(value) is pd.Period:
        return "period", {"ordinal": value.ordinal, "frequency": value.freqstr}
    if type(value) is pd.Interval:
        return "interval", {"left": value.left, "right": value.right, "closed": value.closed}
    return None


def _of_polars(value: Any, pl: Any) -> Parts | None:
    if type(value) not in (pl.DataFrame, pl.Series):
        return None
    series = type(value) is pl.Series
    frame = value.to_frame() if series else value
    if pl.Object in frame.dtypes:  # Arrow would get their addresses
        return None
    stream = np.frombuffer(frame.write_ipc_stream(None).getvalue(), np.uint8)
    return "polars", {"stream": stream, "series": series}


def _of_arrow(value: Any, pa: Any) -> Parts | None:
    if type(value) not in (pa.Table, pa.ChunkedArray):
        return None
    series, sink = type(value) is pa.ChunkedArray, io.BytesIO()
    table = pa.table({"values": value}) if series else value
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return "arrow", {"stream": np.frombuffer(sink.getvalue(), np.uint8), "series": series}


def _pandas() -> Any:
    import pandas

    return pandas


def _frame(columns: list[Any], index: Any, names: Any, attrs: dict) -> Any:
    series = {number: _series(values, None, None, {}) for number, values in enumerate(columns)}
    frame = _pandas().DataFrame(series, index=range(len(index)))
    frame.index, frame.columns, frame.attrs = index, names, attrs
    return frame


def _series(values: Any, index: Any, name: Any, attrs: dict) -> Any:
    series = _pandas().Series(values, index, values.dtype, name)
    series.attrs = attrs
    return series


def _index(values: Any, name: Any, frequency: str | None) -> Any:
    dtype = getattr(values, "dtype", None)
    index = _pandas().Index(values, dtype, name=name, tupleize_cols=False)
    return index if frequency is None else type(index)(index, freq=frequency)


def _nullable(values: np.ndarray, missing: np.ndarray) -> Any:
    kinds = _pandas().arrays
    by_kind = {"b": kinds.BooleanArray, "f": kinds.FloatingArray}
    return by_kind.get(values.dtype.kind, kinds.IntegerArray)(values, missing)


def _text(items: list[str | None], nan: bool) -> Any:
    pd = _pandas()
    if not nan:
        return pd.array(items, "string")
    # Before pandas 3, such a column is one of objects.
    return pd.Series(
        np.array([np.nan if x is None else x for x in items], object), dtype="str"
    ).array


def _timestamp(utc: np.datetime64, zone: dt.tzinfo | None) -> Any:
    moment = _pandas().Timestamp(utc)
    return moment if zone is None else moment.tz_localize("UTC").tz_convert(zone)


def _times(utc: np.ndarray, zone: dt.tzinfo) -> Any:
    return _pandas().DatetimeIndex(utc, tz="UTC").tz_convert(zone).array


def _polars(stream: np.ndarray, series: bool) -> Any:
    import polars

    frame = polars.read_ipc_stream(io.BytesIO(stream.tobytes()))
    return frame.to_series() if series else frame


def _arrow(stream: np.ndarray, series: bool) -> Any:
    import pyarrow

    table = pyarrow.ipc.open_stream(stream.tobytes()).read_all()
    table.validate(full=True)
    return table[0] if series else table


BUILDERS: dict[str, Callable[..., Any]] = {
    "frame": _frame,
    "series": _series,
    "index": _index,
    "multi-index": lambda levels, codes, names: _pandas().MultiIndex(levels, codes, names=names),
    "categorical": lambda **parts: _pandas().Categorical.from_codes(**parts),
    "times": _times,
    "time objects": lambda column: np.asarray(column.astype(object)),
    "nullable": _nullable,
    "text": _text,
    "periods": lambda ordinals, frequency: (
        _pandas().PeriodIndex.from_ordinals(ordinals, freq=frequency).array
    ),
    "intervals": lambda **parts: _pandas().arrays.IntervalArray.from_arrays(**parts),
    "sparse column": lambda values, fill: _pandas().arrays.SparseArray(values, fill_value=fill),
    "arrow column": lambda values: _pandas().arrays.ArrowExtensionArray(values),
    "column": lambda values: _series(values, None, None, {}).array,
    "missing": lambda time: _pandas().NaT if time else _pandas().NA,
    "timestamp": _timestamp,
    "duration": lambda value: _pandas().Timedelta(value),
    "period": lambda ordinal, frequency: _pandas().Period(ordinal=ordinal, freq=frequency),
    "interval": lambda left, right, closed: _pandas().Interval(left, right, closed),
    "polars": _polars,
    "arrow": _arrow,
}
