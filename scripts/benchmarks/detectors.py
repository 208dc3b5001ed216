"""Measures check_op and cross_check as detectors: the faults they catch, and their false alarms.

    python scripts/benchmarks/detectors.py faults --set fresh
    python scripts/benchmarks/detectors.py alarms --checker cross_check

It prints every miss and every alarm, and then the rates. `alarms` needs expecttest.
"""

import argparse
import importlib
import re
import warnings
from collections import Counter, defaultdict

import torch
from detection import kernels, planting, torch_samples
from detection.kernels import Fault

Outcomes = dict[str, list[bool]]


def _print_rates(outcomes: Outcomes) -> None:
    for name, values in outcomes.items():
        print(f"{name}: {sum(values)} of {len(values)} ({sum(values) / len(values):.1%})")


def _faults_by_check_op(faults: list[Fault], seed: int, outcomes: Outcomes) -> None:
    for fault in faults:
        for scale in planting.SCALES:
            # A fault of another dtype's kernel has no form that takes only float32.
            has_float32 = not fault.dtypes or torch.float32 in fault.dtypes
            for only_float32 in (False, True) if has_float32 else (False,):
                form = "float32 only" if only_float32 else "all dtypes"
                alone, referenced = planting.given_to_check_op(fault, scale, only_float32, seed)
                if not (fault.forward or fault.backward):
                    outcomes["check_op, alarms on the sound kernels"].append(bool(referenced))
                    if referenced:
                        print(f"check_op ALARM: {fault.name} ({scale}, {form}): {referenced}")
                    continue
                outcomes["check_op, caught"].append(bool(referenced))
                outcomes["check_op, caught without a reference"].append(bool(alone))
                if not referenced:
                    print(f"check_op missed: {fault.name} ({scale}, {form})")


def _faults_by_cross_check(faults: list[Fault], seed: int, outcomes: Outcomes) -> None:
    for fault in faults:
        for dtype in fault.dtypes or planting.DTYPES:
            for scale in planting.SCALES:
                raised = planting.given_to_cross_check(fault, scale, dtype, seed)
                if not (fault.forward or fault.backward):
                    outcomes["cross_check, alarms on the sound kernels"].append(bool(raised))
                    if raised:
                        print(f"cross_check ALARM: {fault.name} ({scale}, {dtype})")
                    continue
                outcomes["cross_check, left out as no bit changes"].append(raised is None)
                if raised is not None:
                    outcomes["cross_check, caught"].append(raised)
                    outcomes[f"cross_check, caught in {dtype}"].append(raised)
                if raised is False:
                    print(f"cross_check missed: {fault.name} ({scale}, {dtype})")


def planted_faults(options: argparse.Namespace) -> None:
    faults: list[Fault] = importlib.import_module(f"detection.{options.set}_faults").FAULTS
    sound = {
        id(fault.sound): Fault(f"the kernel of {fault.name!r}", fault.sound) for fault in faults
    }
    chosen = [fault for fault in [*faults, *sound.values()] if re.search(options.only, fault.name)]
    kernels.RANDOM.manual_seed(options.seed)
    outcomes: Outcomes = defaultdict(list)
    if "check_op" in options.checker:
        _faults_by_check_op(chosen, options.seed, outcomes)
    if "cross_check" in options.checker:
        _faults_by_cross_check(chosen, options.seed, outcomes)
    print(f"{len(faults)} faults in {len(sound)} kernels")
    _print_rates(outcomes)


def false_alarms(options: argparse.Namespace) -> None:
    outcomes: Outcomes = defaultdict(list)
    left_out: dict[str, set[str]] = defaultdict(set)
    covered: Counter[str] = Counter()
    infos = [info for info in torch_samples.operators() if re.search(options.only, info.full_name)]
    for info in filter(torch_samples.exclusion, infos):
        left_out[torch_samples.exclusion(info)].add(info.full_name)
    infos = [info for info in infos if not torch_samples.exclusion(info)]
    for checker in options.checker:
        each = torch_samples.alarms(infos, checker, options.samples, options.seed)
        for info, found in zip(infos, each, strict=True):
            covered[checker] += bool(found)
            if not found:
                left_out[f"gave {checker} nothing to compare"].add(info.full_name)
            for case, alarms in found:
                outcomes[f"{checker}, samples with an alarm"].append(bool(alarms))
                if alarms:
                    print(f"{checker}: {info.full_name} ({case}): {' | '.join(alarms)}", flush=True)
    for why, names in left_out.items():
        print(f"left out, as it {why} ({len(names)}): {' '.join(sorted(names))}")
    print(f"operators: {dict(covered)}")
    _print_rates(outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["faults", "alarms"])
    checkers = ["check_op", "cross_check"]
    parser.add_argument("--checker", nargs="+", choices=checkers, default=checkers)
    parser.add_argument("--set", choices=["tuning", "fresh"], default="tuning", help="of faults")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--samples", type=int, default=2, help="of each operator, for each case")
    parser.add_argument("--only", default="", help="a pattern for the faults' or operators' names")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, seed {options.seed}")
    (planted_faults if options.what == "faults" else false_alarms)(options)


if __name__ == "__main__":
    main()
