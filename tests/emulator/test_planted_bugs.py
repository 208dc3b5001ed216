import ctypes

import pytest

from tests.emulator import building

RUN = """
import ctypes, sys
run = ctypes.CDLL(sys.argv[1]).run_planted
run.restype = ctypes.c_bool
print("right" if run(sys.argv[2].encode(), int(sys.argv[3])) else "wrong result")
"""

BUGS = [
    ("global_overrun", "asan", "heap-buffer-overflow"),
    ("shared_overrun", "asan", "heap-buffer-overflow"),
    ("misaligned_access", "asan", "misaligned address"),
    ("missing_barrier", "tsan", "data race"),
    ("missing_barrier", "plain", "wrong result"),
    ("non_atomic_sum", "tsan", "data race"),
    ("race_between_blocks", "tsan", "data race"),
    ("missing_wait", "plain", "wrong result"),
    ("off_by_one_wait", "plain", "wrong result"),
    ("return_before_shuffle", "plain", "did not reach a warp operation"),
    ("return_before_barrier", "plain", "did not reach a barrier"),
]


@pytest.mark.parametrize(("kernel", "variant", "report"), BUGS)
def test_a_bug_is_reported_and_its_repair_is_not(kernel, variant, report):
    _, planted = building.build(variant)
    repaired = building.run_python(variant, RUN, planted, kernel, 0)
    assert (repaired.returncode, repaired.stdout) == (0, "right\n"), repaired.stderr
    broken = building.run_python(variant, RUN, planted, kernel, 1)
    assert report in broken.stdout + broken.stderr


PRODUCT = """
import ctypes, os, sys
os.environ["GRIDKIT_EMULATOR_ARCH"] = sys.argv[3]
run = ctypes.CDLL(sys.argv[1]).run_product
run.restype = ctypes.c_bool
print("right" if run(int(sys.argv[2])) else "wrong result")
"""

# In the order of Omission in planted.cu.
OMISSIONS = {
    "nothing": "right",
    "the wait for the copies": "has not been waited for and fenced",
    "their fence": "has not been waited for and fenced",
    "the barrier": "wrong result",
    "the fence for the registers": "without the fence for its registers",
    "the commit": "wrong result",
    "the wait for the products": "wrong result",
    "a warp": "the warps of a warpgroup started different products",
}


@pytest.mark.parametrize("omitted", OMISSIONS)
def test_a_warpgroups_product_needs_each_of_its_steps(omitted):
    number = list(OMISSIONS).index(omitted)
    result = building.run_python("plain", PRODUCT, building.build("plain")[1], number, 90)
    assert OMISSIONS[omitted] in result.stdout + result.stderr


def test_no_other_gpu_has_such_products():
    result = building.run_python("plain", PRODUCT, building.build("plain")[1], 0, 100)
    assert "this GPU has no warpgroup products" in result.stderr


@pytest.mark.parametrize(
    ("rows", "threads", "shared", "error"),
    [(1, 1024, 163 << 10, 0), (1, 1025, 0, 9), (65536, 32, 0, 9), (1, 32, (163 << 10) + 1, 1)],
)
def test_launch_shapes_that_a_gpu_refuses_are_refused(rows, threads, shared, error):
    planted = ctypes.CDLL(building.build("plain")[1])
    assert planted.launch_error(rows, threads, ctypes.c_size_t(shared)) == error


@pytest.mark.parametrize(("adds", "seen"), [("", 64), ("late", 0)])
def test_late_adds_land_only_at_the_end_of_the_launch(monkeypatch, adds, seen):
    monkeypatch.setenv("GRIDKIT_EMULATOR_ADDS", adds)
    assert ctypes.CDLL(building.build("plain")[1]).adds_seen_by_a_later_block() == seen
