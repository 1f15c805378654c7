"""The file: a zip archive of `metadata.json` and one `.npy` member an array, as NumPy's `.npz`."""

import json
import os
import shutil
import struct
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

FORMAT = 3
_READABLE = 2, FORMAT  # format 1 had no files
LIBRARY = "numpyro-exact"
_METADATA = "metadata.json"
# How zipfile, json and NumPy complain of bytes that are not what was written.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
)

FilePath = str | os.PathLike[str]


class Stored(NamedTuple):
    """A result as JSON metadata and the arrays that it names."""

    metadata: dict[str, Any]
    arrays: Mapping[str, np.ndarray]
    objects: list[Any] | None = None  # what only a pickle can hold; None for a file


def write(path: FilePath, stored: Stored) -> None:
    """Write beside the file and then rename, so that a failure leaves the old file as it was."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: create the folder {target.parent} first.")
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot save to {path}, which is no plain file. Give a file's name.")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            with zipfile.ZipFile(file, "w") as archive:
                with archive.open(_METADATA, "w", force_zip64=True) as member:
                    member.write(json.dumps(stored.metadata, allow_nan=False).encode())
                for name, array in stored.arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: FilePath) -> Stored:
    """The content of a file, once its checksums and its format number have passed."""
    if Path(path).is_dir():
        raise ValueError(f"{path} is a directory. Give load the file that result.save() wrote.")
    with Path(path).open("rb") as file:
        start = file.read(2)
        if start[:1] == b"\x80":
            raise ValueError(
                f"{path} is a pickle, which load does not open, since that would run code from it. "
                "If you trust it, open it with pickle.load, and then .save() the result."
            )
        if not b"PK".startswith(start):
            raise _foreign(path)
        try:
            with zipfile.ZipFile(file) as archive:
                # NumPy would act on a damaged header before zipfile has seen the checksum.
                if member := archive.testzip():
                    raise zipfile.BadZipFile(f"{member} fails its checksum")
                names = archive.namelist()
                metadata = json.loads(archive.read(_METADATA)) if _METADATA in names else {}
                ours = isinstance(metadata, dict) and metadata.get("library") == LIBRARY
                arrays = _arrays(archive) if ours and metadata.get("format") in _READABLE else {}
        except _DAMAGE as error:
            raise damaged(path, error) from error
    if not ours:
        raise _foreign(path)
    require_known_format(metadata, str(path))
    return Stored(metadata, arrays)


def require_known_format(metadata: Mapping[str, Any], source: str) -> None:
    version = metadata.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(
            f"{source} was stored in format {version} by a later release, and this one reads up "
            f"to format {FORMAT}. Upgrade {LIBRARY}."
        )
    if version not in _READABLE:
        raise damaged(source, ValueError(f"its format number is {version!r}"))


def damaged(path: FilePath, error: Exception) -> ValueError:
    return ValueError(
        f"{path} is truncated or damaged ({type(error).__name__}: {error}). Copy it again from "
        "its source, or save the result again."
    )


def _foreign(path: FilePath) -> ValueError:
    return ValueError(
        f"{path} is not a result of {LIBRARY}. Give load a file that result.save() wrote."
    )


def _arrays(archive: zipfile.ZipFile) -> dict[str, np.ndarray]:
    arrays = {}
    for name in archive.namelist():
        if name.endswith(".npy"):
            with archive.open(name) as member:
                arrays[name[:-4]] = np.lib.format.read_array(member, allow_pickle=False)
    return arrays
