"""Turn DataFrames, Series, lists and other array-likes into NumPy arrays with their labels."""

import sys
from typing import Any

import jax
import numpy as np
from scipy import sparse


def is_frame(value: Any) -> bool:
    """Whether `value` is a DataFrame or Series of a library that narwhals knows."""
    if isinstance(value, np.ndarray | jax.Array | float | int | None):
        return False
    import narwhals as nw

    return nw.dependencies.is_into_dataframe(value) or nw.dependencies.is_into_series(value)


def is_xarray(value: Any) -> bool:
    """Whether `value` is a DataArray or a Dataset. This does not import xarray."""
    xr = sys.modules.get("xarray")
    return isinstance(value, (getattr(xr, "DataArray", ()), getattr(xr, "Dataset", ())))


def is_pandas_column(value: Any) -> bool:
    """Whether `value` is a pandas Index or extension array, such as `.values` gives for text."""
    pd = sys.modules.get("pandas")
    if not hasattr(pd, "api"):  # absent, or another thread is still importing it
        return False
    return isinstance(value, pd.Index | pd.api.extensions.ExtensionArray)  # type: ignore[union-attr]


def frame_labels(value: Any) -> tuple[list[Any] | None, np.ndarray | None]:
    """The column names of a DataFrame, and the index of a pandas object."""
    import narwhals as nw

    frame = nw.from_native(value, eager_only=True, allow_series=True)
    index = nw.maybe_get_index(frame)
    columns = list(frame.columns) if isinstance(frame, nw.DataFrame) else None
    return columns, None if index is None else index.to_numpy()


def as_array(
    value: Any, name: str, *, keep_integers: bool = False
) -> tuple[np.ndarray, list[Any] | None, np.ndarray | None]:
    """Return `value` in float64, with its column and row labels where it has them.

    Nulls and masked entries become NaN. `name` is the argument's name, for errors. With
    `keep_integers`, integers stay integers and booleans stay booleans.
    """
    columns = rows = None
    if is_frame(value):
        columns, rows = frame_labels(value)
        value = _frame_values(value, name)
    elif sparse.issparse(value):
        value = value.toarray()
    elif np.ma.isMaskedArray(value):
        value = np.ma.filled(value.astype(np.float64), np.nan)
    try:
        array = np.asarray(value)
        if array.dtype.kind in "USMmc":
            raise TypeError(f"its type is {array.dtype}")
        kept = {"i": np.int64, "u": np.int64, "b": np.bool_} if keep_integers else {}
        return array.astype(kept.get(array.dtype.kind, np.float64), copy=False), columns, rows
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} is not a rectangular array of real numbers ({error}). "
            "Encode text and dates as numbers, and give every row the same length."
        ) from None


def _frame_values(value: Any, name: str) -> np.ndarray:
    import narwhals as nw

    frame = nw.from_native(value, eager_only=True, allow_series=True)
    if isinstance(frame, nw.Series):
        return _column_values(frame, name)
    if all(dtype == nw.Float64 for dtype in frame.schema.values()):
        values = frame.to_numpy()
        if values.dtype == np.float64:
            return values
    columns = [_column_values(c, f"column {c.name!r} of {name}") for c in frame.iter_columns()]
    return np.stack(columns).T


def _column_values(column: Any, place: str) -> np.ndarray:
    import narwhals as nw

    if not (column.dtype.is_numeric() or column.dtype == nw.Boolean):
        raise ValueError(
            f"{place} holds {column.dtype} values, not numbers. Drop it, move it to the index, or "
            "encode it as numbers (dummy columns or integer codes for text, elapsed time for "
            "dates)."
        )
    if column.null_count():
        missing = column.is_null().to_numpy()
        return np.where(missing, np.nan, column.cast(nw.Float64).fill_null(0.0).to_numpy())
    return column.to_numpy()
