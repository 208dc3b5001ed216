"""A program that installs conda packages: CHANNEL SCRATCH PREFIX FINAL_PREFIX PACKAGE...

It runs in a process of its own, because rattler's threads cannot be stopped otherwise, and would
go on writing after Ctrl-C. It prints one JSON object a line, and its bar on standard error.
"""

import asyncio
import json
import sys
from pathlib import Path

# A firewall may drop packets without an answer, and the index is the first thing asked for.
_SECONDS_FOR_THE_INDEX = 120
_SECONDS_FOR_A_PACKAGE = 1800


def _tell(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


async def _install(channel: str, scratch: str, prefix: str, final: str, *packages: str) -> None:
    import rattler

    impatient = rattler.Client.default_client(max_retries=1, timeout=_SECONDS_FOR_THE_INDEX)
    records = await rattler.solve(
        [channel],
        packages,
        gateway=rattler.Gateway(cache_dir=Path(scratch, "index"), client=impatient),
        virtual_packages=rattler.VirtualPackage.detect(),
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
        client=rattler.Client.default_client(timeout=_SECONDS_FOR_A_PACKAGE),
        execute_link_scripts=False,
        show_progress=sys.stderr.isatty(),
    )


if __name__ == "__main__":
    try:
        asyncio.run(_install(*sys.argv[1:]))
    except Exception as error:  # rattler's errors have no common base.
        _tell(error=str(error))
    else:
        _tell(done=True)
