"""A wheel is built once, and never taken where anything that decides it has changed."""

import os
import shutil
from dataclasses import replace

import pytest

from gridkit.extensions.install import cache_key, sources, wheel_cache
from gridkit.extensions.install.order import Order
from gridkit.extensions.install.wheel_cache import Told
from gridkit.extensions.plan import plan_for_torch
from gridkit.toolchain import cache_contents
from tests.extensions.test_plan import python
from tests.support.machines import machine
from tests.support.projects import gridkit, module, setup_py, value_of, write
from tests.support.workplace import Workplace

TOLD = Told([], b"", [], [], [])


@pytest.fixture
def setup(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return plan_for_torch(machine([86], ["12.4"]), python(tmp_path, "12.4"))


def test_the_key_follows_all_that_is_known_beforehand(setup, tmp_path):
    def key(name, files=(), order=Order(""), setup=setup, env=()):  # noqa: B008
        project = write(tmp_path / name / "op", {"setup.py": "", "a.cu": ""} | dict(files))
        copy = sources.private_copy(project, tmp_path / f"copy-{name}")
        return cache_key.key(project, copy, order, setup, dict(env), [])

    same = key("a")
    assert key("b", {"build/a.o": ""}, Order("", ("--no-deps",)), env={"MAX_JOBS": "1"}) == same
    other_gpu = plan_for_torch(machine([90], ["12.4"]), setup.python)
    others = [
        key("c", {"a.cu": " "}),
        key("d", {"data.json": ""}),
        key("e", order=Order("", repair=False)),
        key("f", order=Order("", ("--config-settings=a=b",))),
        key("g", setup=other_gpu),
        key("h", env={"NVCC_APPEND_FLAGS": "-DX"}),
    ]
    assert len({same, *others}) == 7


def test_a_damaged_entry_is_passed_over_and_the_oldest_make_room(setup, tmp_path, monkeypatch):
    observer, wheel = cache_key.Observer(tmp_path, setup, {"A": "1"}), tmp_path / "a.whl"
    facts = {"variable A": observer.observe("variable A")}
    (out := tmp_path / "out").mkdir()
    wheel.write_bytes(bytes(400_000))
    monkeypatch.setenv("GRIDKIT_WHEEL_CACHE_MB", "1")
    for age, digit in enumerate("12"):
        wheel_cache.keep(digit * 16, facts, wheel, TOLD)
        os.utime(next(tmp_path.glob(f"cache/gridkit/wheels/{digit}*")), (age, age))
    assert wheel_cache.find("1" * 16, replace(observer, env={}), out) is None
    assert wheel_cache.find("1" * 16, observer, out)
    wheel_cache.keep("3" * 16, facts, wheel, TOLD)
    assert [entry.name[0] for entry in cache_contents.entries("wheels")] == ["1", "3"]
    next(tmp_path.glob("cache/gridkit/wheels/3*/a.whl")).write_bytes(b"cut")
    assert wheel_cache.find("3" * 16, observer, out) is None


@pytest.mark.slow
def test_another_environment_takes_it_until_something_that_it_read_changes(place, fake_driver):
    first = """import helper
flags = [f"-DFROM_FILE={open('../number.txt').read()}", f"-DSWITCH={helper.switch}"]"""
    extension = '[CppExtension("toy", ["a.cpp"], extra_compile_args=flags)]'
    files = {
        "op/setup.py": "import sys; sys.path.insert(0, '.')\n" + setup_py(extension, first),
        "op/helper.py": "import os; switch = os.environ['TOY'.lower()]",
        "op/a.cpp": module("toy", "FROM_FILE + SWITCH + NEAR", '#include "../near.h"'),
        "number.txt": "100",
        "near.h": "#define NEAR 1",
    }
    root = write(place.folder / "repository", files)
    assert not gridkit(place, "install", root / "op", toy="10")["from_cache"]

    other = Workplace(place.folder / "other", fake_driver)
    other.env["XDG_CACHE_HOME"] = place.env["XDG_CACHE_HOME"]
    root = shutil.copytree(root, other.folder / "moved")

    def install(switch="10", **changed):
        write(root, {name.replace("_", "."): text for name, text in changed.items()})
        report = gridkit(other, "install", root / "op", toy=switch)
        return report["from_cache"], value_of(other, "toy")

    assert install() == (True, 111)
    assert install(switch="20") == (False, 121)
    assert install(number_txt="200") == (False, 211)
    assert install(number_txt="100", near_h="#define NEAR 2") == (False, 112)


@pytest.mark.slow
def test_what_a_setup_py_looks_at_far_from_the_project_counts_too(place):
    far = write(place.folder / "far away", {"helper.py": "H = 1", "second/q.h": "#define Q 100"})
    first = f"""import sys, subprocess
far = {str(far)!r}
sys.path.insert(0, far)
import helper
if os.environ.get("ASKS"): subprocess.getoutput("cat /etc/hostname")
flags = [f"-DH={{helper.H + 10 * os.path.exists(far + '/second/flag.txt')}}"]"""
    extension = """[CppExtension("toy", ["a.cpp"], extra_compile_args=flags,
        include_dirs=[far + "/first", far + "/second"])]"""
    files = {
        "setup.py": setup_py(extension, first),
        "a.cpp": module("toy", "H + Q", "#include <q.h>"),
    }
    root = write(place.folder / "a/b/op", files)

    def install(changed, **variables):
        write(far, changed)
        return gridkit(place, "install", root, **variables)["from_cache"], value_of(place, "toy")

    assert (install({}), install({})) == ((False, 101), (True, 101))
    assert install({"helper.py": "H = 2 "}) == (False, 102)
    assert install({"second/flag.txt": ""}) == (False, 112)
    assert install({"first/q.h": "#define Q 200"}) == (False, 212)
    assert install({}, ASKS="1") == (False, 212)
    assert len(list(place.folder.glob("cache/gridkit/wheels/*"))) == 4
