"""The switch that makes gridkit's operators fill new outputs with a value that no kernel gives.

With it, a kernel that does not run cannot pass a check. It is here because the checker sets it
and the operators read it, and neither imports the other. It holds on autograd's threads too.
"""

import contextlib
from collections.abc import Iterator

active = False


@contextlib.contextmanager
def poisoned() -> Iterator[None]:
    global active
    before = active
    active = True
    try:
        yield
    finally:
        active = before
