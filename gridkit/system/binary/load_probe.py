"""Has the driver load device code, and launches nothing. loading.py runs this file as a script.

Its argument is a file with the GPUs' numbers, and each binary's path with the places of its
containers. For each GPU and binary it prints the driver's status for every container.
"""

import ctypes
import json
import os
import sys
from ctypes import byref, c_int, c_uint, c_void_p

PREFIX = "gridkit-loaded "


def _load(cuda: ctypes.CDLL, image: bytes) -> int:
    module, count = c_void_p(), c_uint()
    status: int = cuda.cuModuleLoadData(byref(module), image)
    if status:
        return status
    if hasattr(cuda, "cuFuncLoad") and not cuda.cuModuleGetFunctionCount(byref(count), module):
        kernels = (c_void_p * count.value)()
        if count.value and not cuda.cuModuleEnumerateFunctions(kernels, count, module):
            status = next(filter(None, (cuda.cuFuncLoad(c_void_p(each)) for each in kernels)), 0)
    cuda.cuModuleUnload(module)
    return status


def _main() -> None:
    with open(sys.argv[1]) as file:
        order = json.load(file)
    cuda = ctypes.CDLL(order["library"])
    if not hasattr(cuda, "cuFuncLoad"):  # Before CUDA 12.4, only this loads every kernel.
        os.environ["CUDA_MODULE_LOADING"] = "EAGER"
    for index in order["gpus"]:
        device, context = c_int(), c_void_p()
        status = (
            cuda.cuInit(0)
            or cuda.cuDeviceGet(byref(device), index)
            or cuda.cuDevicePrimaryCtxRetain(byref(context), device)
            or cuda.cuCtxSetCurrent(context)
        )
        if status:
            sys.exit(f"CUDA error {status} on GPU {index}")
        for path, places in order["binaries"]:
            with open(path, "rb") as file:
                images = (os.pread(file.fileno(), end - start, start) for start, end in places)
                statuses = [_load(cuda, image) for image in images]
            print(f"\n{PREFIX}{json.dumps([index, path, statuses])}", flush=True)


if __name__ == "__main__":
    _main()
    os._exit(0)  # The answers are out, and a broken driver may hang in its clean-up.
