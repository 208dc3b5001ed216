"""The one lock between processes, on one node or on several that share a folder.

It is a file that its holder keeps fresh, and not `flock`, which Lustre refuses or honours only
within a node. A dead holder's lock is taken at once on its own node, and elsewhere once it is old.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

SUFFIX = ".lease"
# Longer than NFS keeps a file's date. Every version of gridkit must use the same.
_SECONDS_UNTIL_OLD = 90
_SECONDS_BETWEEN_TRIES = 0.2


class BusyError(Exception):
    """Another process holds the lock."""


@contextlib.contextmanager
def held(path: Path, on_wait: Callable[[], object] | None) -> Iterator[None]:
    """Guards `path`, through a file beside it. Raises OSError if that cannot be written.

    If another process holds it, this calls `on_wait` and waits, or without one raises BusyError.
    """
    import filelock  # Slow to import, and most programs never take a lock.

    path.parent.mkdir(parents=True, exist_ok=True)
    lease = filelock.SoftFileLease(
        f"{path}{SUFFIX}", lease_duration=_SECONDS_UNTIL_OLD, heartbeat_interval=10
    )
    try:
        # A second try follows the one that clears a dead holder's file away.
        lease.acquire(timeout=_SECONDS_BETWEEN_TRIES)
    except filelock.Timeout:
        if on_wait is None:
            raise BusyError(path) from None
        on_wait()
        lease.acquire(poll_interval=_SECONDS_BETWEEN_TRIES)
    try:
        yield
    finally:
        lease.release()
