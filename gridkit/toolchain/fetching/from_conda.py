"""A program that installs conda packages: SECONDS SCRATCH PREFIX FINAL_PREFIX PACKAGE...

It runs in a process of its own, because rattler's threads cannot be stopped otherwise, and would
go on writing after Ctrl-C. It reads the channel from standard input, where no other user sees its
password. It prints one JSON object a line, and its bar on standard error.
"""

import asyncio
import contextlib
import json
import os
import select
import socket
import sys
import threading
import time
from pathlib import Path

# rattler can only limit a whole request, which a slow line would exceed.
_NO_LIMIT = 7 * 24 * 3600
_BYTES_RECEIVED = slice(128, 136)  # In Linux's struct tcp_info.


def _tell(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def _received() -> int:
    total = 0
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError), socket.fromfd(int(name), socket.AF_INET, 0) as line:
            state = line.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.stop)
            total += int.from_bytes(state[_BYTES_RECEIVED], sys.byteorder)
    return total


def _watch(scratch: str, seconds: float) -> None:
    """Ends the program with its parent, or once nothing has been received or unpacked for long."""
    last, since = None, time.monotonic()
    # Standard input closes as soon as the parent dies.
    while not select.select([sys.stdin], [], [], min(1, seconds / 4))[0]:
        now = _received(), sum(len(names) for _, _, names in os.walk(scratch))
        if now != last:
            last, since = now, time.monotonic()
        elif time.monotonic() - since > seconds:
            _tell(error=f"the server was silent for {seconds:g} s")
            break
    os._exit(1)


async def _install(channel: str, scratch: str, prefix: str, final: str, *packages: str) -> None:
    import rattler

    client = rattler.Client.default_client(timeout=_NO_LIMIT)
    # The toolkit may be for another machine, and gridkit has judged the driver itself.
    detected = (package.into_generic() for package in rattler.VirtualPackage.detect())
    records = await rattler.solve(
        [channel],
        packages,
        gateway=rattler.Gateway(cache_dir=Path(scratch, "index"), client=client),
        virtual_packages=[p for p in detected if not p.name.normalized.startswith("__cuda")],
    )
    _tell(
        size=sum(record.size or 0 for record in records),
        packages=sorted(record.file_name for record in records),
    )
    await rattler.install(
        records,
        target_prefix=prefix,
        alternative_target_prefix=final,
        cache_dir=Path(scratch, "packages"),
        client=client,
        execute_link_scripts=False,
        show_progress=sys.stderr.isatty(),
    )


if __name__ == "__main__":
    channel = sys.stdin.readline().removesuffix("\n")
    threading.Thread(target=_watch, args=(sys.argv[2], float(sys.argv[1])), daemon=True).start()
    try:
        asyncio.run(_install(channel, *sys.argv[2:]))
    except Exception as error:  # rattler's errors have no common base.
        _tell(error=str(error))
    else:
        _tell(done=True)
