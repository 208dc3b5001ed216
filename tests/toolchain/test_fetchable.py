"""What is fetched for which machine."""

from dataclasses import replace

import pytest

from gridkit.toolchain import choice, parts
from gridkit.toolchain.facts import observe
from tests.support.machines import machine, toolkit, version

NO_HOST = {"host": None, "problem": "it does not accept this compiler"}
LIST = "TORCH_CUDA_ARCH_LIST"


def cached(*names):
    return frozenset(part for part in parts.KNOWN if part.name in names)


def bare(facts):
    return replace(facts, compiler=None, host_compilers=())


@pytest.mark.parametrize(
    ("facts", "names"),
    [
        (machine([86]), ""),
        (machine([75], cuda="12.2"), "cuda-12.2"),
        (machine([70], cuda="12.4"), "cuda-12.4"),
        (machine([89], cuda="12.7"), "cuda-12.6"),
        (machine([120], cuda="12.8"), "cuda-12.8"),
        (machine([70], cuda="13.0"), "cuda-12.9"),
        (machine([75], cuda="12.2", compiler=13), "gcc-12 cuda-12.2"),
        (machine([89], []), "cuda-13.0-pypi"),
        (machine([89], [], has_pip=False), "cuda-13.0"),
        (machine([], [], None, {"FORCE_CUDA": "1"}), "cuda-13.0-pypi"),
        (machine([], ["12.4"], None, {LIST: "12.0"}), "cuda-13.0-pypi"),
        (machine([86], runtime=version("12.6")), "cuda-12.6"),
        (machine([86], [toolkit("12.4", **NO_HOST)], compiler=14), "gcc-12"),
        (machine([37], [toolkit("11.8", **NO_HOST)], compiler=13), "gcc-11"),
        (
            machine([86], [], env={"CUDA_HOME": "/x"}, named_toolkit=toolkit("12.4", **NO_HOST)),
            "gcc-12",
        ),
        (bare(machine([], [], None)), "gcc-12"),
        (bare(machine([86], [])), "gcc-12 cuda-13.0"),
        (bare(machine([86], [toolkit("13.0", cudart=None, **NO_HOST)])), "gcc-12"),
        (bare(machine([86], [], cuda="11.4")), ""),
        (machine([89], [], cached=cached("cuda-12.4")), "cuda-12.4"),
        (machine([120], [], "12.8", cached=cached("cuda-12.4")), "cuda-12.8"),
        (machine([70], env={"GRIDKIT_FETCH": "0"}), ""),
        (machine([70], env={"GRIDKIT_FETCH": "0"}, cached=cached("cuda-12.2")), "cuda-12.2"),
        (bare(machine([], [], None, {"GRIDKIT_FETCH": "0"})), ""),
    ],
)
def test_what_is_fetched(facts, names):
    assert [need.part.name for need in choice.needs(facts)] == names.split()


def test_a_toolkit_that_fails_with_the_machines_compiler_gets_one_and_then_gives_up():
    facts = machine([70], [toolkit("12.4", **NO_HOST)], added=cached("cuda-12.4"))
    assert [need.part.name for need in choice.needs(facts)] == ["gcc-12"]
    exhausted = replace(facts, added=cached("cuda-12.4", "gcc-12"))
    assert not choice.needs(exhausted) and choice.choose(exhausted).problems


def test_a_forced_fetch_takes_nothing_that_is_installed(fake_driver, tmp_path):
    settings = {"GRIDKIT_FETCH": "1", "CUDA_HOME": "/x", "XDG_CACHE_HOME": str(tmp_path)}
    needs = choice.needs(observe(fake_driver.env(86, **settings)))
    assert [need.part.name for need in needs] == ["gcc-12", "cuda-13.0"]
    assert all("GRIDKIT_FETCH=1" in need.why for need in needs)


def test_a_refusal_names_every_setting_that_stands_in_the_way():
    env = {"GRIDKIT_FETCH": "0", "CUDA_HOME": "/cuda/bin/nvcc", "GRIDKIT_CUDA": "1"}
    (problem,) = choice.choose(machine([86], ["13.0"], cuda="12.1", env=env)).problems
    assert problem.fix.startswith("Run `unset GRIDKIT_FETCH CUDA_HOME`, and gridkit fetches CUDA")
    assert "GRIDKIT_CUDA=0" not in problem.fix
