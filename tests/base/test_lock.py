import subprocess
import sys

import pytest

from gridkit.base import lock

HOLD = """import pathlib, socket, sys
if sys.argv[2]:
    socket.gethostname = lambda: sys.argv[2]
from gridkit.base import lock
with lock.held(pathlib.Path(sys.argv[1]), None):
    print(flush=True)
    sys.stdin.read()
"""


def is_busy(path):
    try:
        with lock.held(path, on_wait=None):
            return False
    except lock.BusyError:
        return True


@pytest.mark.parametrize("node", ["", "another-node"])
def test_only_a_holder_that_is_known_to_be_dead_loses_it_at_once(tmp_path, node):
    command = [sys.executable, "-c", HOLD, tmp_path / "thing", node]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert is_busy(tmp_path / "thing")
        holder.kill()
    assert is_busy(tmp_path / "thing") == bool(node)
