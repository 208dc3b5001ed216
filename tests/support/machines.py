"""Facts of machines that do not exist, for the planner."""

from dataclasses import replace

from gridkit.system.machine.arch import Arch
from gridkit.system.machine.gpus import Gpu, Machine
from gridkit.system.machine.releases import RELEASES, Version
from gridkit.toolchain.compilers import Compiler, Family
from gridkit.toolchain.facts import Facts, Settings
from gridkit.toolchain.toolkits import Toolkit


def version(text):
    return Version(*map(int, text.split(".")))


def gcc(major):
    return Compiler((f"/usr/bin/g++-{major}",), Family.GCC, Version(major, 1))


def toolkit(name, **changes):
    release = next(r for r in RELEASES if r.version == version(name))
    nvcc = f"/opt/cuda-{name}/bin/nvcc"
    made = Toolkit(nvcc, release.version, release.archs, "rt.a", release.newest_gcc, gcc(11))
    return replace(made, **changes)


def driver(*gpus, cuda="13.4"):
    found = tuple(Gpu(f"Card{n}", Arch.from_number(n), index) for index, n in enumerate(gpus))
    return Machine(found, version(cuda) if cuda else None)


def machine(gpus=(), toolkits=("13.0",), cuda="13.4", env=None, compiler=11, **changes):
    return Facts(
        settings=Settings.read(env or {}),
        machine=driver(*gpus, cuda=cuda),
        toolkits=tuple(toolkit(t) if isinstance(t, str) else t for t in toolkits),
        compiler=gcc(compiler),
        host_compilers=(gcc(compiler),),
        **changes,
    )
