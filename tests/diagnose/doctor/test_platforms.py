import platform
from dataclasses import replace
from pathlib import Path

import pytest
from packaging import tags

from gridkit.diagnose.doctor import platforms
from gridkit.system.binary.elf import Linkage
from gridkit.system.python.interpreter import Python, examine
from tests.diagnose.doctor.packages import OLD_SUFFIX, SUFFIX, install, module_source, wheel, write
from tests.support.machines import version

WINDOWS, MACOS = b"MZ\x90\0" + bytes(99), b"\xcf\xfa\xed\xfe" + bytes(99)


def interpreter(tag):
    suffixes = (f".cpython-{tag}-x86_64-linux-gnu.so", ".abi3.so", ".so")
    return Python(Path(), version("3.13"), (), suffixes=suffixes, glibc=version("2.28"))


USUAL, FREE = interpreter("313"), interpreter("313t")
MUSL = replace(USUAL, glibc=None)


@pytest.mark.parametrize(
    ("tag", "judged_for", "made_for"),
    [
        ("py2.py3-none-any", FREE, None),
        ("cp313-cp313-linux_x86_64", MUSL, None),
        ("cp38-abi3-manylinux_2_34_x86_64.manylinux2014_x86_64", USUAL, None),
        ("cp313-cp313t-manylinux_2_28_x86_64", FREE, None),
        ("cp313-cp313-musllinux_1_2_x86_64", MUSL, None),
        ("cp310-cp310-manylinux1_x86_64", USUAL, "Python 3.10"),
        ("cp314-abi3-linux_x86_64", USUAL, "the stable ABI of Python 3.14 and later"),
        ("cp38-abi3-linux_x86_64", FREE, "the stable ABI of Python 3.8 and later"),
        ("cp313-cp313-linux_x86_64", FREE, "Python 3.13"),
        ("cp313-cp313t-linux_x86_64", USUAL, "free-threaded Python 3.13"),
        ("pp310-pypy310_pp73-linux_x86_64", USUAL, "PyPy 3.10"),
        ("cp313-cp313-manylinux2014_aarch64", USUAL, "aarch64"),
        ("cp313-cp313-manylinux_2_34_x86_64", USUAL, "glibc 2.34 or later"),
        ("cp313-cp313-manylinux2014_x86_64", MUSL, "Linux with glibc"),
        ("cp313-cp313-musllinux_1_2_x86_64", USUAL, "Linux with musl"),
        ("py3-none-macosx_11_0_arm64", USUAL, "macOS"),
        ("cp39-cp39-win_amd64", USUAL, "Python 3.9 on Windows"),
    ],
)
def test_the_tags_of_a_wheel(tag, judged_for, made_for):
    misfit = platforms.of_wheel(f"ops-1.0-{tag}.whl", judged_for)
    assert (misfit and misfit.made_for) == made_for


def test_every_wheel_that_this_python_takes_fits_it():
    this = examine()
    assert [tag for tag in tags.sys_tags() if platforms.of_wheel(f"a-1-{tag}.whl", this)] == []


@pytest.mark.parametrize(
    ("name", "libc", "judged_for", "made_for"),
    [
        ("_C.abi3.so", "libc.so.6", USUAL, None),
        ("_C.abi3.so", "libc.so.6", FREE, "the stable ABI"),
        ("_C.cpython-313-x86_64-linux-gnu.so", "libc.so.6", FREE, "Python 3.13"),
        ("_C.so", "libc.musl-x86_64.so.1", USUAL, "Linux with musl"),
        ("_C.so", "libc.so.6", MUSL, "Linux with glibc"),
    ],
)
def test_the_name_and_the_c_library_of_a_binary(name, libc, judged_for, made_for):
    misfit = platforms.of_binary(name, Linkage("", needed=(libc,)), judged_for, None)
    assert (misfit and misfit.made_for) == made_for


def test_a_wheel_or_a_file_for_elsewhere_is_one_error(doctor, tmp_path, module):
    s390 = module[:18] + b"\x16\0" + module[20:]
    files = {"a.pyd": WINDOWS, "a.dll": WINDOWS, "a.dylib": MACOS, "a.so": s390}
    write(tmp_path, files | {f"a{OLD_SUFFIX}": module})
    wheel(tmp_path / "a-1-py3-none-win_amd64.whl", {"a/x.pyd": WINDOWS, "a/y.pyd": WINDOWS})
    wheel(tmp_path / "a-1-py3-none-macosx_11_0_arm64.whl", {"a/x.so": MACOS})
    wheel(tmp_path / "re-named-.whl", {"a/x.pyd": WINDOWS, "a/y.pyd": WINDOWS})
    for name, made_for in {
        "a.pyd": "Windows",
        "a.dll": "Windows",
        "a.dylib": "macOS",
        "a.so": f"s390x, and this is {platform.machine()}",
        f"a{OLD_SUFFIX}": "Python 3.8",
        "a-1-py3-none-win_amd64.whl": "Windows",
        "a-1-py3-none-macosx_11_0_arm64.whl": "macOS",
        "re-named-.whl": "Windows",
    }.items():
        verdict = doctor(tmp_path / name, "--gpu=8.0", "--driver=580")
        assert [finding["code"] for finding in verdict["findings"]] == ["package_mismatch"], name
        assert f"was built for {made_for}" in verdict.said("package_mismatch")


def test_a_package_may_bundle_binaries_for_other_systems(site, ask, module):
    others = {"ops/attach.pyd": WINDOWS, "ops/mac.so": MACOS, f"ops/_C{OLD_SUFFIX}": module}
    install(
        site, "ops", {"ops/__init__.py": "from . import _C", f"ops/_C{SUFFIX}": module} | others
    )
    assert ask("ops") == []


def test_an_untagged_module_for_another_python(ask, tmp_path, workshop):
    source = module_source("old", 'extern "C" void PyString_Size(); void f() { PyString_Size(); }')
    (finding,) = ask(workshop.library(tmp_path / "old.so", source))
    assert finding["code"] == "package_mismatch"
    assert "lacks: PyString_Size." in finding["message"]
