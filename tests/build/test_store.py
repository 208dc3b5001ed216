import subprocess

import pytest

from gridkit.build import store
from tests.emulator import building
from tests.support.installation import stage, stage_rebuild
from tests.support.machines import driver


@pytest.fixture
def add(tmp_path):
    def add(name, cubins, binary=None, **options):
        binary = binary or building.build("plain")[0]
        return stage_rebuild(tmp_path / name, tmp_path / "shelf", binary, cubins, **options)

    return add


def chosen(known, gpu, cuda="13.0"):
    machine = driver(gpu, cuda=cuda)
    return store.choose(known, machine.gpus[0], machine)


def test_a_cubin_comes_before_ptx_and_an_old_driver_gets_an_old_runtime(add):
    ptx = add("a", [80], ptx=[80])
    new, old = add("b", [90]), add("c", [90], version="12.4")
    known = [ptx, new, old]
    assert [chosen(known, gpu) for gpu in (90, 100, 75)] == [new, ptx, None]
    assert chosen(known, 90, cuda="12.2") == old


def test_a_binary_that_needs_another_nodes_library_is_passed_over(add, tmp_path):
    (tmp_path / "foreign.c").write_text("int newer(void); int f(void) { return newer(); }")
    command = ["gcc", "-shared", "-fPIC", "foreign.c", "-o", "foreign.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    foreign, fitting = add("a", [90], tmp_path / "foreign.so"), add("b", [90])
    assert chosen([foreign, fitting], 90) == fitting


@pytest.mark.parametrize("name", ["cuda.so", "build.json"])
def test_an_entry_that_lacks_a_file_is_damaged(add, name):
    whole, broken = add("a", [80]), add("b", [90])
    (broken.folder / name).unlink()
    (whole.folder.parent / ".unfinished-0").mkdir()
    assert store.survey(whole.folder.parent) == ([whole], [broken.folder])


@pytest.mark.parametrize("name", ["portable.so", "build.json"])
def test_only_copies_of_one_installation_share_rebuilds(tmp_path, name):
    one, other = stage(tmp_path / "one"), stage(tmp_path / "other")
    assert store.shelf(one) == store.shelf(other)
    (other / name).write_bytes((other / name).read_bytes() + b" ")
    assert store.shelf(one) != store.shelf(other)


def test_the_command_names_a_python_whose_gridkit_is_not_on_the_path():
    command = store.command(driver(90, 80, 90).gpus, "/my env/bin/python")
    assert command == "'/my env/bin/python' -m gridkit rebuild --gpu '8.0;9.0'"
