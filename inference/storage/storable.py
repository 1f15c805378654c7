"""What gives a result its `save` and its pickle."""

import pkgutil
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

from .archive import FilePath, Stored, write

# All that a pickle names of this package. It is part of the format, wherever the function lives.
ENTRY_POINT = "ppl_inference:restore"


class Storable(ABC):
    """Gives a result its `save` and its pickle, which hold the same content."""

    @abstractmethod
    def stored(self, *, for_pickle: bool) -> Stored:
        """The result as metadata and arrays."""

    def save(self, path: FilePath) -> None:
        """Write one file, for `ppl_inference.load`. If that fails, an existing file is intact."""
        write(path, self.stored(for_pickle=False))

    def __reduce__(self) -> tuple:
        metadata, arrays, objects = self.stored(for_pickle=True)
        return pkgutil.resolve_name(ENTRY_POINT), (metadata, arrays, objects or [])

    def __copy__(self: Any) -> Any:
        """A shallow copy shares the arrays, and so must share the guards on them too."""
        return replace(self)
