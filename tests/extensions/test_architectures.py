"""A project's own architectures. They give way only where that keeps its results."""

import os
import subprocess

import pytest

from gridkit.base.findings import FindingError
from gridkit.extensions.hook import arch_flags, architectures
from gridkit.system.machine.arch import archs, parse_list
from tests.support.helpers import real_toolkit
from tests.support.projects import gridkit, kernel, said, setup_py, write

CUDA_13 = archs(75, 80, 86, 90, 100, 103, 120)
CUDA_12 = CUDA_13 | archs(50, 60, 61, 70)


def own(flags):
    return arch_flags.outputs_of(arch_flags.split(flags.split())[0])


def chosen(flags, plan, buildable=CUDA_13, guards=()):
    outputs = architectures.choose(own(flags), parse_list(plan).targets, buildable, guards)
    return " ".join(f"{o.virtual.number}>{o.cubin.number if o.cubin else 'ptx'}" for o in outputs)


@pytest.mark.parametrize(
    "flags",
    [
        ["-gencode", "arch=compute_75,code=sm_80"],
        ["-gencode=arch=compute_75,code=[sm_80,compute_75]"],
        ["--generate-code", "code=sm_80,arch=compute_75"],
        ["-arch=compute_75", "-code=sm_80,sm_86"],
        ["--gpu-architecture", "sm_80"],
        ["-arch=compute_80"],
    ],
)
def test_flags_are_read_as_nvcc_reads_them(flags):
    def images(flags):
        command = [real_toolkit().nvcc, "--dryrun", "-c", "-x", "cu", os.devnull, *flags]
        words = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
        return sorted(word.partition(",file")[0] for word in words if "--image3=" in word)

    options, others = arch_flags.split(["-O3", *flags, "-DARCH=1"])
    assert others == ["-O3", "-DARCH=1"]
    assert images([output.flag for output in arch_flags.outputs_of(options)]) == images(flags) != []


@pytest.mark.parametrize(
    ("flags", "plan", "buildable", "result"),
    [
        ("-arch=sm_50", "8.6+PTX", CUDA_13, "86>86 86>ptx"),
        ("-arch=native", "8.6", CUDA_13, "86>86"),
        ("-arch=sm_86", "7.5", CUDA_13, "75>75"),
        ("-gencode=arch=compute_100f,code=sm_100f", "10.0;10.3+PTX", CUDA_13, "100f>100f"),
        ("-gencode=arch=compute_90a,code=sm_90a", "8.0;9.0", CUDA_13, "90a>90a"),
        ("-gencode=arch=compute_90a,code=sm_90a", "8.0", CUDA_13, "90a>90a"),
        ("-arch=sm_80 -gencode=arch=compute_90a,code=sm_90a", "8.6;9.0", CUDA_13, "86>86 90a>90a"),
        ("-arch=compute_60 -code=sm_70", "7.0;8.6+PTX", CUDA_12, "60>70 60>86 60>ptx"),
        ("-arch=sm_61", "8.6", CUDA_12, "61>86"),
        ("-arch=sm_35", "6.1;8.6", CUDA_12, "61>61 60>86"),
        ("-arch=sm_61 -gencode=arch=compute_70,code=sm_70", "8.6", CUDA_12, "86>86"),
    ],
)
def test_what_is_built(flags, plan, buildable, result):
    assert chosen(flags, plan, buildable) == result


def test_threads_in_step_are_never_given_up():
    with pytest.raises(FindingError, match="__syncwarp"):
        chosen("-arch=compute_60 -code=sm_70", "8.6")


@pytest.mark.parametrize(
    ("condition", "result"),
    [
        ("__CUDA_ARCH__ < 600", "75>75 90>90"),
        ("__CUDA_ARCH__ >= 800", "90>90"),
        ("__CUDA_ARCH__ >= 900", "75>75 90>90"),
        ("(__CUDA_ARCH__ == 800)", "80>ptx"),
    ],
)
def test_no_gpu_gets_a_kernel_whose_code_may_vanish(tmp_path, condition, result):
    write(tmp_path, {"k.cu": "", "k.cuh": f"#if {condition}"})
    guards = architectures.guards_in([str(tmp_path / "k.cu")])
    assert chosen("-arch=sm_80", "7.5;9.0", guards=guards) == result


def project(place, **extensions):
    listed = (
        f"CUDAExtension({name!r}, ['{name}.cu'], extra_compile_args={{'nvcc': {flags.split()}}})"
        for name, (flags, _) in extensions.items()
    )
    files = {f"{name}.cu": kernel(name, body) for name, (_, body) in extensions.items()}
    return write(place.folder / "toy", files | {"setup.py": setup_py(f"[{', '.join(listed)}]")})


def holds(report):
    return {item["path"].partition(".")[0]: item["cubins"] for item in report["extensions"]}


@pytest.mark.slow
def test_each_extension_gets_its_own(place):
    family = "#ifndef __CUDA_ARCH_FAMILY_SPECIFIC__\n#ifdef __CUDA_ARCH__\n#error\n#endif\n#endif"
    toy = project(
        place,
        general=("", ""),
        hopper=("-gencode=arch=compute_90a,code=sm_90a", 'asm("wgmma.fence.sync.aligned;");'),
        family=("-gencode=arch=compute_100f,code=sm_100f", family),
    )
    report = gridkit(place, "install", toy, "--gpu=9.0;10.0")
    assert holds(report) == {"general": ["9.0", "10.0"], "hopper": ["9.0a"], "family": ["10.0f"]}
    assert "builds it for those alone" in said(report, "warning") and not report["repairs"]


@pytest.mark.slow
def test_what_compiles_only_for_its_own_is_built_as_pip_would(place):
    toy = project(place, ampere=("-arch=sm_80", 'asm("cp.async.wait_all;");'))
    assert holds(gridkit(place, "install", toy, "--gpu=7.5;8.0")) == {"ampere": ["8.0"]}


@pytest.mark.slow
def test_a_toolkit_that_cannot_keep_threads_in_step_installs_nothing(place):
    toy = project(place, old=("-arch=compute_60 -code=sm_70", ""))
    assert "stay in step" in said(gridkit(place, "install", toy, status=1), "error")
