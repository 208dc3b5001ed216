"""The commands in the environments that people have."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support import projects
from tests.support.helpers import ROOT
from tests.support.projects import PYTHON_ONLY, gridkit, said, value_of, write
from tests.support.workplace import users_site

pytestmark = pytest.mark.slow

TOY = {"setup.py": PYTHON_ONLY, "toy.py": "V = 1"}
KILLER = """#!/bin/sh
case "$*" in *toy.cpp*)
  echo "$MAX_JOBS" >> "$0.jobs"
  [ "$MAX_JOBS" -le "$ROOM" ] || { echo "g++: fatal error: Killed signal terminated program cc1plus"; exit 1; }
esac
exec g++ "$@"
"""  # noqa: E501


def without(place, *starts):
    """Leaves these packages out of the environment."""
    site = place.folder / "fewer"
    site.mkdir()
    for entry in users_site().iterdir():
        if not entry.name.startswith(starts):
            (site / entry.name).symlink_to(entry)
    place.see(ROOT, site)


def test_each_command_runs_with_only_the_installed_gridkit_and_torch(place):
    place.see(users_site())
    if os.environ.get("CI"):
        assert place.run("-c", "import pytest").returncode and not any(users_site().glob("wheel"))
    log = write(place.folder, {"log": "RuntimeError: Ninja is required to load C++ extensions"})
    for status, *words in (
        (0, "install", write(place.folder / "toy", TOY)),
        (0, "rebuild", "toy"),
        (0, "arch"),
        (0, "env"),
        (1, "explain", log / "log"),
        (0, "doctor", "toy"),
        (0, "selftest"),
        (0, "cache", "clear"),
    ):
        done = place.run("-m", "gridkit", *words, "--json")
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
        assert json.loads(done.stdout)["schema"] == 1
    assert value_of(place, "toy") == 1


def test_without_pip_it_installs_and_adds_none(place):
    without(place, "pip")
    toy = write(place.folder / "my toy", TOY)
    gridkit(place, "install", f"toy @ {toy.as_uri()}")
    assert (value_of(place, "toy"), sorted(os.listdir(toy))) == (1, sorted(TOY))
    assert place.run("-c", "import pip").returncode != 0


def test_without_flock_it_installs(place):
    refuses = "import errno, fcntl\ndef flock(*_): raise OSError(errno.ENOSYS, 'not implemented')\n"
    site = write(place.folder / "lustre", {"sitecustomize.py": f"{refuses}fcntl.flock = flock"})
    toy = write(place.folder / "toy", TOY)
    assert gridkit(place, "install", toy, "--no-package-check", PYTHONPATH=str(site))["installed"]


def test_a_cache_that_cannot_be_written_stops_only_what_must_last(place):
    blocked = {"XDG_CACHE_HOME": str(write(place.folder, {"file": ""}) / "file")}
    blocked["TMPDIR"] = str(place.folder)
    toy = write(place.folder / "toy", TOY)
    for words in (("install", toy, "--no-package-check"), ("rebuild", "toy")):
        assert "The cache cannot be written" in gridkit(place, *words, **blocked)["printed"]
    refused = place.run("-m", "gridkit", "env", **blocked)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "the cache: Not a directory" in refused.stderr and "XDG_CACHE_HOME" in refused.stderr


def test_full_disks_are_named_and_the_earlier_wheel_stays(place):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    toy = write(place.folder / "toy", TOY | {"toy.py": f"V = '{os.urandom(99_000).hex()}'"})
    python = shlex.quote(str(place.folder / "env/bin/python"))
    script = f"""mkdir small && mount -t tmpfs -o size=40k none small
        echo earlier > small/toy-1-py3-none-any.whl
        XDG_CACHE_HOME=$PWD/small/cache TMPDIR=$PWD {python} -m gridkit install {toy} \
            --no-package-check --wheel-dir small
        echo status $? && cat small/*.whl && ls -A small"""
    command = ["unshare", "-rm", "sh", "-c", script]
    shown = subprocess.check_output(command, env=place.env, cwd=place.folder, text=True)
    assert "The cache cannot be written (No space left" in shown
    assert "--wheel-dir: the wheel cannot be kept" in shown
    assert shown.endswith("status 1\nearlier\ncache\ntoy-1-py3-none-any.whl\n")


def test_a_projects_guard_sets_the_jobs_and_a_kill_halves_them(place):
    guard = "os.environ.setdefault('MAX_JOBS', '1')"
    script = projects.setup_py("[CppExtension('toy', ['toy.cpp'])]", guard)
    toy = write(place.folder / "toy", {"setup.py": script, "toy.cpp": projects.module("toy")})
    compiler = write(place.folder, {"bin/g++": KILLER}) / "bin/g++"
    compiler.chmod(0o755)
    place.env.pop("MAX_JOBS", None)

    def jobs(status, **variables):
        report = gridkit(place, "install", toy, status=status, CXX=str(compiler), **variables)
        seen = Path(f"{compiler}.jobs").read_text().split()
        Path(f"{compiler}.jobs").unlink()
        return seen, said(report, "error")

    seen, error = jobs(1, ROOM="0")
    assert seen == ["1"] and "even as the only job" in error
    assert jobs(0, ROOM="2", MAX_JOBS="5") == (["5", "2"], "")
    assert "MAX_JOBS" not in gridkit(place, "env")["variables"]
