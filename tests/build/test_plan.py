from dataclasses import replace

import pytest

from gridkit.base.findings import FindingError, UsageError
from gridkit.build.plan import make_plan
from gridkit.system.machine.arch import format_list
from tests.support.machines import machine, toolkit

LIST = "TORCH_CUDA_ARCH_LIST"
PORTABLE = "7.5;8.0;8.6;9.0;10.0;12.0+PTX"
BAN = {"GRIDKIT_FETCH": "0"}
NO_HOST = {"host": None, "problem": "it accepts gcc up to 11, not gcc 13.1"}


@pytest.mark.parametrize(
    ("facts", "listed", "source"),
    [
        (machine([86], env={LIST: "9.0 7.5"}), "7.5;9.0", "13.0"),
        (machine([120, 86, 100, 86]), "8.6;10.0;12.0+PTX", "13.0"),
        (machine(cuda=None), PORTABLE, "13.0"),
        (machine(toolkits=["11.8"], cuda=None), "6.0;7.0;7.5;8.0;8.6;9.0+PTX", "11.8"),
        (machine([70, 80], ["13.0", "12.4"]), "7.0;8.0+PTX", "12.4"),
        (machine([86], ["13.0", "12.4"], cuda="12.2"), "8.6+PTX", "12.4"),
        (machine([86], ["12.9", "12.4"], cuda="12.4"), "8.6+PTX", "12.4"),
        (machine([120], ["12.4", "12.8"]), "12.0+PTX", "12.8"),
        (machine([86], [toolkit("11.8", **NO_HOST), "12.4"]), "8.6+PTX", "12.4"),
        (machine([], ["12.8", "12.9"], env={LIST: "10.0f"}), "10.0f", "12.9"),
        (machine([86], cuda="12.4", env={LIST: "9.0", "GRIDKIT_SELFTEST": "0"}), "9.0", "13.0"),
        (machine([86], env={"CUDA_HOME": "/x"}, named_toolkit=toolkit("12.4")), "8.6+PTX", "12.4"),
    ],
)
def test_architectures_and_toolkit(facts, listed, source):
    plan = make_plan(facts)
    assert format_list(plan.targets) == listed
    assert str(plan.toolkit.version) == source


@pytest.mark.parametrize(
    ("gpus", "name", "listed", "how"),
    [
        ([121], "12.8", "12.0+PTX", "the cubin for 12.0"),
        ([80, 120], "12.4", "8.0;9.0+PTX", "PTX for 9.0"),
    ],
)
def test_a_gpu_newer_than_the_toolkit_gets_a_stand_in_and_a_notice(gpus, name, listed, how):
    plan = make_plan(machine(gpus, [name]))
    assert format_list(plan.targets) == listed
    assert [how in notice.message for notice in plan.notices] == [True]


@pytest.mark.parametrize(
    ("facts", "why"),
    [
        (machine([], [], None), "no GPU and no CUDA toolkit"),
        (machine([], [], None, {"FORCE_CUDA": "0", "CUDA_HOME": "/x"}), "/x has no bin/nvcc"),
        (machine([86], env={"GRIDKIT_CUDA": "0", "FORCE_CUDA": "1"}), "GRIDKIT_CUDA=0"),
    ],
)
def test_a_cpu_only_build_says_why(facts, why):
    plan = make_plan(facts)
    assert (plan.targets, plan.toolkit) == ((), None)
    assert why in plan.notices[0].message


@pytest.mark.parametrize(
    ("facts", "code", "fix"),
    [
        (machine([70], env=BAN), "toolkit_cannot_target", "gridkit fetches CUDA 12.9"),
        (replace(machine([], [], None, BAN), compiler=None), "host_toolchain", "GRIDKIT_FETCH"),
        (
            machine([70], [], env={"CUDA_HOME": "/x"}, named_toolkit=toolkit("13.0")),
            "toolkit_cannot_target",
            "`unset CUDA_HOME`, and gridkit fetches CUDA 12.9",
        ),
        (
            machine([70], [toolkit("12.4", **NO_HOST)], env={"CUDAHOSTCXX": "c"}, compiler=15),
            "host_toolchain",
            "unset CUDAHOSTCXX",
        ),
        (machine([86], cuda="12.4", env=BAN), "driver", "cuda-version=12.9"),
        (machine([86], [], cuda="11.4"), "host_toolchain", "install CUDA 11.8"),
        (machine([75], cuda="10.2"), "driver", "Upgrade the NVIDIA driver"),
        (
            machine([37], [toolkit("11.8", **NO_HOST)], env=BAN, compiler=13),
            "host_toolchain",
            "install g++-11",
        ),
        (machine(env={LIST: "3.5;12.0"}), "toolkit_cannot_target", "No CUDA release"),
        (machine([86], env={"CUDA_HOME": "/x"}), "host_toolchain", "unset CUDA_HOME"),
        (
            machine(env={"CUDA_HOME": "/x", LIST: "12.0"}, named_toolkit=toolkit("12.4")),
            "toolkit_cannot_target",
            "gridkit takes CUDA 13.0",
        ),
    ],
)
def test_what_cannot_work_fails_with_the_fix(facts, code, fix):
    with pytest.raises(FindingError) as error:
        make_plan(facts)
    assert error.value.findings[0].code == code
    assert fix in error.value.findings[-1].fix


@pytest.mark.parametrize(
    "env",
    [
        {LIST: "8.5"},
        {"GRIDKIT_CUDA": "maybe"},
        {"MAX_JOBS": "0"},
        {"GRIDKIT_SELFTEST_TIMEOUT": "soon"},
    ],
)
def test_a_bad_setting_is_refused_by_name(env):
    ((name, value),) = env.items()
    with pytest.raises(UsageError, match=f"{name}: .*'{value}'"):
        make_plan(machine(env=env))


@pytest.mark.parametrize(
    ("processors", "gib", "env", "jobs"),
    [(8, 64, {}, 8), (64, 3, {}, 3), (4, 0, {}, 1), (2, 1, {"MAX_JOBS": "5\r"}, 5)],
)
def test_job_count(processors, gib, env, jobs):
    assert make_plan(machine(env=env, processors=processors, memory=gib << 30)).jobs == jobs


def test_other_processors_get_the_portable_kernels_only():
    assert make_plan(replace(machine(), cpu_kind="aarch64")).instruction_sets == ("portable",)


@pytest.mark.parametrize("listed", ["10.0;10.0f", "All;12.0f"])
def test_a_family_beside_its_plain_architecture_is_refused(listed):
    with pytest.raises(UsageError, match=r"0f' covers"):
        make_plan(machine(env={LIST: listed}))
