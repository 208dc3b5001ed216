"""`gridkit install` on small projects, with real compiles. They include no header of torch."""

import os
import re
import shlex
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from gridkit.system.binary import fatbin
from tests.support import projects
from tests.support.helpers import real_toolkit

pytestmark = pytest.mark.slow

MODULE = """#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "%s"};
PyMODINIT_FUNC PyInit_%s() { return PyModule_Create(&definition); }
"""
KERNEL = "__global__ void fill(float* x) { x[threadIdx.x] = %s; }\n"
SETUP = """import os, torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension
{first}
setup(name="softclip", version="1", packages=["softclip"], ext_modules=[{extensions}],
      cmdclass={{"build_ext": BuildExtension.with_options({options})}}, {more})
"""
ONE = 'CUDAExtension("softclip._C", ["module.cpp", "kernel.cu"])'
CPU_ONLY = 'CppExtension("softclip._C", ["module.cpp"])'


@pytest.fixture
def place(place):
    shutil.rmtree(place.project)
    write(place, {"softclip/__init__.py": "", "module.cpp": MODULE % ("_C", "_C")})
    return place


def write(place, files):
    projects.write(place.project, files)


def setup_py(place, extensions=ONE, first="", options="", more="", value="1"):
    script = SETUP.format(extensions=extensions, first=first, options=options, more=more)
    write(place, {"setup.py": script, "kernel.cu": KERNEL % value})


def names(report):
    return sorted(repair["name"] for repair in report["repairs"])


def compiled(report):
    log = Path(report["log"]).read_text()
    return [Path(name).name for name in re.findall(r"\[\d+/\d+\] .* -c (.+?\.c\w*)\b'? -o", log)]


def small_wheel(folder, name):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        info = f"{name}-1.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


def problems(report):
    """But for the note that the checkout hides the package."""
    return [
        each for each in report["findings"] if "Python that starts there" not in each["message"]
    ]


def test_an_old_setup_py_is_repaired_as_foreseen(place):
    first = """import helper
assert torch.cuda.is_available() and torch.cuda.get_device_capability() == (8, 6)
os.environ["TORCH_CUDA_ARCH_LIST"] = "3.7+PTX"
flags = {"cxx": ["-std=c++14"], "nvcc": ["-std=c++14", "-gencode", "arch=compute_50,code=sm_50"]}"""
    extension = ONE.replace("])", "], extra_compile_args=flags)")
    setup_py(place, extension, first, more='install_requires=["companion"]')
    write(place, {"pyproject.toml": '[build-system]\nrequires = ["helper", "torch==1.4"]'})
    write(place, {"softclip/__init__.py": "import companion"})
    for name in ("helper", "companion"):
        small_wheel(place.folder / "wheels", name)
    index = ("--", "--find-links", str(place.folder / "wheels"))
    expected = ["architectures", "build_requirements", "cxx_standard", "gpu_questions"]

    assert names(place.install("--gpu=8.6", "--dry-run")) == expected
    refused = place.install("--gpu=8.6", "--no-repair", *index)
    assert (refused["installed"], refused["repairs"]) == (False, [])
    report = place.install("--gpu=8.6", *index)
    assert (report["installed"], names(report), problems(report)) == (True, expected, [])
    (binary,) = place.site.glob("softclip/_C*.so")
    assert fatbin.read(binary).to_json() == {"cubins": ["8.6"], "ptx": ["8.6"]}
    assert (place.site / "companion.py").exists() and not (place.site / "helper.py").exists()


def test_extensions_compile_together_and_a_second_attempt_reuses_what_it_can(place):
    extensions = """CUDAExtension("softclip._C", ["module.cpp", "kernel.cu", "../common.cpp"]),
        CppExtension("softclip._D", ["other.cpp", "../common.cpp", "plain.c"],
                     include_dirs=["h"])"""
    setup_py(place, extensions, options="use_ninja=False", value="mistake")
    files = {
        "other.cpp": "#include <value.h>\n" + MODULE % ("_D", "_D"),
        "h/value.h": "",
        "plain.c": "int new = 1;",
        "../common.cpp": "int common = 1;",
    }
    write(place, files)
    failed = place.install("--gpu=8.6")
    assert not failed["installed"] and "mistake" in str(failed["findings"])
    assert "[5/5]" in Path(failed["log"]).read_text()

    write(place, {"kernel.cu": KERNEL % "1", "h/value.h": "int value;"})
    os.utime(place.project / "h/value.h", (0, 0))  # Contents decide, and not dates.
    report = place.install("--gpu=8.6")
    assert (report["installed"], report["repairs"]) == (True, [])
    assert sorted(compiled(report)) == ["kernel.cu", "other.cpp"]
    assert not list(place.folder.glob("cache/gridkit/objects/*/"))
    assert sorted(path.name for path in place.project.parent.iterdir()) == [
        "common.cpp",
        "softclip",
    ]


def test_a_git_url_is_repaired_under_compilers_and_a_toolkit_with_spaces_in_their_paths(place):
    setup_py(place, value="FLT_MAX")
    repository = place.project.parent
    projects.commit(repository)
    tools = place.folder / "my tools"
    tools.mkdir()
    for name in ("gcc", "g++"):
        (tools / f"our-{name}").symlink_to(shutil.which(name))
    (tools / "cuda").symlink_to(real_toolkit().home)
    variables = {"CC": tools / "our-gcc", "CXX": tools / "our-g++", "CUDA_HOME": tools / "cuda"}
    url = f"git+{repository.as_uri()}#subdirectory=softclip"
    done = place.run("-m", "gridkit", "install", url, "--gpu=8.6", **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "repaired [missing_include]" in done.stdout and "[2/2] compiling" in done.stderr
    (patch,) = place.folder.glob("cache/gridkit/logs/*.patch")
    assert "+#include <cfloat>" in patch.read_text()


def test_compilers_with_flags_and_an_error_at_its_place_in_the_users_file(place):
    setup_py(place, value="FLT_MAX + mistake")
    write(place, {"module.cpp": "int from_the_flag = FLAG;\n" + MODULE % ("_C", "_C")})
    command = "-m", "gridkit", "install", place.project, "--gpu=8.6"
    variables = {"CC": "gcc -pthread", "CXX": "g++ -DFLAG=1"}
    failed = place.run(*command, **variables)
    # In the copy, a repair has put an include above that line.
    assert f"{place.project / 'kernel.cu'}(1): error" in failed.stdout.replace("\n", "")
    assert "<its source>" not in failed.stdout
    setup_py(place)
    done = place.run(*command, **variables)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("source", "severity"),
    [("from torch._six import string_classes", "error"), ("import undeclared_thing", "warning")],
)
def test_the_python_half_must_import_too(place, source, severity):
    setup_py(place, CPU_ONLY)
    (place.project / "kernel.cu").unlink()
    write(place, {"softclip/__init__.py": source})
    report = place.install("--gpu=8.6")
    (finding,) = problems(report)
    assert (finding["severity"], report["installed"]) == (severity, severity != "error")
    assert source.split()[1] in finding["message"]
    if severity == "error":
        assert place.install("--gpu=8.6", finding["fix"].split()[-1].rstrip("."))["installed"]


def test_gridkit_env_repairs_a_just_in_time_build(place):
    own_check = """#include <c10/util/Exception.h>
#ifndef CHECK_EQ
#define CHECK_EQ(a, b) ((a) == (b))
#endif
static_assert(CHECK_EQ(1, 1));
"""
    write(place, {"kernel.cu": KERNEL % "FLT_MAX", "module.cpp": own_check + MODULE % ("_C", "_C")})
    program = f"""import os
from torch.utils.cpp_extension import load
os.environ["TORCH_CUDA_ARCH_LIST"] = "3.7"
sources = {[str(place.project / name) for name in ("module.cpp", "kernel.cu")]}
print(load("_C", sources, extra_cuda_cflags=["-std=c++11"]).__file__)"""
    exports = place.run("-m", "gridkit", "env", "--gpu=8.6").stdout
    python = shlex.join([str(place.folder / "env/bin/python"), "-c", program])
    env = place.env | {"TORCH_EXTENSIONS_DIR": str(place.folder / "built")}
    done = subprocess.run(exports + python, shell=True, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert fatbin.read(Path(done.stdout.splitlines()[-1])).to_json()["cubins"] == ["8.6"]
