"""The progress bar of a long call."""

from typing import Any

from tqdm.auto import tqdm

QUIET_SECONDS = 5  # before a progress bar appears unasked


def progress_bar(*steps: Any, progress: bool | None, **options: Any) -> tqdm:
    """A bar that shows at once, never, or by default once the wait is long."""
    delay = 0 if progress else QUIET_SECONDS
    return tqdm(*steps, delay=delay, disable=progress is False, **options)
