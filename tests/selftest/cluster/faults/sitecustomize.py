"""Plants FAULT_<rank> in that rank, and shortens the self-test to one operator."""

import os
import signal
import sys
import time

fault = os.environ.get(f"FAULT_{os.environ.get('RANK', os.environ.get('SLURM_PROCID'))}")
command = " ".join(sys.orig_argv)
is_rank = "-m gridkit.selftest" in command and "torch.distributed.run" not in command

if is_rank and fault == "absent":
    os._exit(0)

if "gridkit.base.child" in command:
    sys.path.insert(0, os.getcwd())
    import torch.distributed

    from gridkit.native import binaries
    from gridkit.selftest import grid_samples, sparse_samples

    grid_samples.OPERATORS, sparse_samples.OPERATORS = (grid_samples.gridding,), ()
    kernels = {
        "wrong": lambda *_, **__: None,
        "crash": lambda *_, **__: os.kill(os.getpid(), signal.SIGSEGV),
        "killed": lambda *_, **__: os.kill(os.getppid(), signal.SIGKILL),
        "hang": lambda *_, **__: time.sleep(1000),
    }
    if fault in kernels:
        binaries.cpu().gridding_forward = kernels[fault]
    if fault == "old torch":
        torch.__version__ = "2.5.0"
    if fault == "killed in the all-reduce":
        torch.distributed.all_reduce = kernels["killed"]
    if fault == "no network":
        os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
    if fault == "lossy network":
        real = torch.distributed.all_reduce
        torch.distributed.all_reduce = lambda values: (real(values), values[7:9].zero_())
