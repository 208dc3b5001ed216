"""The switch that makes gridkit's operators fill new outputs with a value that no kernel gives.

With it, a kernel that does not run cannot pass a check. It is here because the checker sets it
and the operators read it, and neither imports the other. It holds on autograd's threads too.
"""

import contextlib
from collections.abc import Iterator

active = False
# For a workspace: NaN in float16, vast in the other types, and never the -1 that stands for none.
BYTE = 0x7F


@contextlib.contextmanager
def poisoned() -> Iterator[None]:
    global active
    before = active
    active = True
    try:
        yield
    finally:
        active = before
