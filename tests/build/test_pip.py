"""Real installs into new environments. They fetch the build requirements from the package index."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import zipfile

import pytest

from gridkit.system.binary import fatbin
from gridkit.toolchain import toolkits
from tests.support.helpers import OBJECTS, ROOT, real_toolkit
from tests.support.samples import assert_sample

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("my research")


@pytest.fixture(scope="module")
def checkout(work):
    folder = work / "gridkit arch"
    for name in ("csrc", "gridkit"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "test"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def new_venv(tmp_path_factory):
    """Each test gets a copy, as installing pip into another one takes seconds."""
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return folder


class Environment:
    """It has no torch until its first `selftest`. Installs share their objects, to save time."""

    def __init__(self, folder, work, fake_driver, new_venv):
        self.folder, self.work, self.fake_driver = folder, work, fake_driver
        shutil.copytree(new_venv, folder / "an env", symlinks=True)
        self.python = folder / "an env/bin/python"
        (self.site,) = folder.glob("an env/lib/*/site-packages")
        self.binary = self.site / "_gridkit_native/cuda.so"

    def run(self, *command, gpus=(), **variables):
        # What the user's own cache holds would change the choice of toolkit.
        variables.setdefault("XDG_CACHE_HOME", str(self.work / "cache"))
        variables.setdefault("GRIDKIT_BUILD_DIR", OBJECTS)
        variables.setdefault("PIP_COMPILE", "0")  # Of the build's requirements, few files are read.
        env = self.fake_driver.env(*gpus, **variables)
        result = subprocess.run(
            command,
            env=env,
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert "Traceback" not in result.stdout
        return result

    def pip(self, *args, prefix=(), **options):
        return self.run(*prefix, self.python, "-m", "pip", "install", "--no-deps", *args, **options)

    def selftest(self, **options):
        (self.site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        output = self.run(self.python, "-m", "gridkit.selftest", "--json", **options).stdout
        return json.JSONDecoder().raw_decode(output, output.index("{"))[0]


@pytest.fixture
def env(tmp_path, work, fake_driver, new_venv):
    return Environment(tmp_path, work, fake_driver, new_venv)


def test_a_gpu_that_cannot_run_fails_the_install_unless_the_selftest_is_off(env, checkout):
    real_toolkit()
    url = f"git+{checkout.as_uri()}"
    failed = env.pip(url, gpus=[90])
    assert failed.returncode != 0
    verdict = failed.stdout[failed.stdout.index("gridkit: the self-test failed") :]
    for words in (
        "Fake [bold] GPU 90",
        "CUDA error",
        "cubins for 9.0",
        "Fix:",
        "GRIDKIT_SELFTEST=0",
    ):
        assert words in verdict
    assert not env.binary.exists() and "<" not in verdict.partition("Fix:")[2].splitlines()[0]

    assert env.pip(url, gpus=[90], GRIDKIT_SELFTEST="0").returncode == 0
    assert fatbin.read(env.binary).to_json() == {"cubins": ["9.0", "9.0a"], "ptx": ["9.0"]}
    report = env.selftest(gpus=[90])
    assert (report["cuda"], report["build"]["selftest"]["cuda"]) == ("failed", "skipped")


def test_a_list_that_misses_the_gpu_fails_and_leaves_nothing_for_the_next_plan(env, checkout):
    real_toolkit()
    failed = env.pip(checkout, gpus=[90], TORCH_CUDA_ARCH_LIST="sm_75,", FAKE_NAME="NVIDIA H100")
    assert failed.returncode != 0
    assert "needs code for 9.0, and the binary holds cubins for 7.5 and no PTX" in failed.stdout
    verdict = re.search(r" *gridkit: the self-test failed.*?=0\.\n", failed.stdout, re.DOTALL)
    assert_sample("installing.md", "failed-install", textwrap.dedent(verdict[0]))
    assert shlex.split(re.search("Fix: Rebuild: (.*)", verdict[0])[1])[-1] == str(checkout)

    platform = f"{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
    stale = checkout / f"build/lib.{platform}/_gridkit_native/cuda.so"
    stale.parent.mkdir(parents=True)
    stale.write_text("stale")
    assert env.pip(checkout, gpus=[90], GRIDKIT_CUDA="0").returncode == 0
    assert not env.binary.exists()
    assert env.selftest()["cuda"] == "not-built"


def test_a_bad_list_fails_before_compiling(env, checkout):
    objects = env.folder / "objects"
    failed = env.pip(checkout, TORCH_CUDA_ARCH_LIST="8.6;volt", GRIDKIT_BUILD_DIR=str(objects))
    assert failed.returncode != 0
    assert "'volt' is not a GPU architecture" in failed.stdout
    assert not objects.exists()


def test_a_wheel_built_from_the_sdist_installs_with_uv(env, checkout):
    real_toolkit()
    build = (sys.executable, "-m", "build", "--outdir", "dist", checkout)
    assert env.run(*build, TORCH_CUDA_ARCH_LIST="7.5").returncode == 0
    (wheel,) = env.folder.glob("dist/*.whl")
    tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if "dist-info" not in top} == {"gridkit", "_gridkit_native"}
    carried = {"_gridkit_native/csrc/bindings.cpp", "_gridkit_native/include/Python.h"}
    assert carried <= set(zipfile.ZipFile(wheel).namelist())
    uv = (sys.executable, "-m", "uv", "pip", "install", "--no-deps", "--python", env.python)
    assert env.run(*uv, wheel).returncode == 0
    report = env.selftest()
    assert (report["ok"], report["cuda"]) == (True, "no-gpu")
    assert report["build"]["holds"] == {"cubins": ["7.5"], "ptx": []}


def test_an_editable_install_keeps_binaries_out_of_the_checkout(env, checkout):
    assert env.pip("-e", checkout, GRIDKIT_CUDA="0").returncode == 0
    assert not (checkout / "_gridkit_native").exists()
    assert (env.site / "_gridkit_native/csrc/bindings.cpp").exists()
    assert env.selftest()["ok"]


@pytest.fixture
def no_toolkit(fake_driver):
    """A command prefix that hides every nvcc, in a private mount namespace."""
    paths = [shlex.quote(str(nvcc)) for nvcc in toolkits._candidates(fake_driver.env())]
    script = "".join(f"mount --bind /dev/null {path} && " for path in paths)
    prefix = ("unshare", "-rm", "env", "-u", "CUDA_HOME", "sh", "-c", script + 'exec "$@"', "sh")
    if subprocess.run([*prefix, "true"], capture_output=True).returncode != 0:
        pytest.skip("cannot make a mount namespace")
    return prefix


def test_without_a_toolkit_or_a_gpu_the_build_is_for_the_cpu_and_says_so(env, checkout, no_toolkit):
    assert env.pip(checkout, prefix=no_toolkit).returncode == 0
    report = env.selftest()
    assert (report["ok"], report["cuda"]) == (True, "not-built")
    assert "no GPU and no CUDA toolkit" in report["build"]["notices"][0]["message"]


def test_without_a_toolkit_nvcc_comes_from_pypi(env, checkout, no_toolkit):
    result = env.pip(checkout, prefix=no_toolkit, gpus=[75], GRIDKIT_SELFTEST="0")
    assert result.returncode == 0, result.stdout
    assert fatbin.read(env.binary).to_json() == {"cubins": ["7.5"], "ptx": ["7.5"]}
    assert env.selftest()["build"]["plan"]["toolkit"]["nvcc"].endswith("nvidia/cu13/bin/nvcc")


def test_a_v100_under_a_cuda_12_driver_gets_its_toolkit_from_conda_forge(env, checkout, no_toolkit):
    cache = env.folder / "a cache"
    settings = {"GRIDKIT_SELFTEST": "0", "XDG_CACHE_HOME": str(cache)}
    result = env.pip("-v", checkout, prefix=no_toolkit, gpus=[70], cuda=12040, **settings)
    assert result.returncode == 0, result.stdout
    assert re.search(r"fetching CUDA 12.4 \(\d+ MB\) .* because no CUDA toolkit", result.stdout)
    assert fatbin.read(env.binary).to_json() == {"cubins": ["7.0"], "ptx": ["7.0"]}
    shutil.rmtree(cache)
    report = env.selftest()
    assert (report["ok"], report["cuda"]) == (True, "no-gpu")
