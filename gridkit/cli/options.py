"""Options that several commands share."""

import argparse

from gridkit.base.findings import UsageError
from gridkit.system.machine import arch, releases


def add_gpu(parser: argparse.ArgumentParser, verb: str) -> None:
    text = f"{verb} for these capabilities, such as 9.0 or '8.0;8.9', and not for this machine"
    parser.add_argument("--gpu", action="append", default=[], metavar="LIST", help=text)


def gpus(args: argparse.Namespace) -> list[arch.Arch]:
    capabilities = set()
    for typed in args.gpu:
        request = arch.parse_list(typed, "--gpu")
        if request is None or request.everything:
            raise UsageError(arch.invalid_entry(typed, "names no GPU", "--gpu"))
        capabilities |= {target.arch.base for target in request.targets}
    for capability in capabilities:
        is_future = max(releases.KNOWN_ARCHS) < capability < arch.Arch(20, 0)
        if capability not in releases.KNOWN_ARCHS and not is_future:
            raise UsageError(arch.invalid_entry(str(capability), "is no GPU's capability", "--gpu"))
    return sorted(capabilities)
