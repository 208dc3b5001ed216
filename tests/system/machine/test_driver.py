import pytest

from gridkit.system.machine import driver


def shown(found):
    return [(gpu.index, str(gpu.capability)) for gpu in found.gpus]


def test_gpus_and_driver_are_read_from_the_library(fake_driver):
    found = driver.detect(fake_driver.env(86, 120, cuda=12080))
    assert shown(found) == [(0, "8.6"), (1, "12.0")]
    assert found.gpus[0].name == "Fake [bold] GPU 86"
    assert found.driver_name == "driver 999.1 (CUDA 12.8)"
    assert found.driver_library == str(fake_driver.folder / "whole" / "libcuda.so.1")
    assert found.problem is None


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("1", [(0, "8.6"), (None, "9.0"), (None, "8.6")]),
        ("2,0", [(0, "9.0"), (1, "8.6"), (None, "8.6")]),
        ("2,7,0", [(0, "9.0"), (None, "8.6"), (None, "8.6")]),
        ("-1", [(None, c) for c in ("9.0", "8.6", "8.6")]),
        ("", [(None, c) for c in ("9.0", "8.6", "8.6")]),
    ],
)
def test_hidden_gpus_are_found_and_matched_by_uuid(fake_driver, visible, expected):
    found = driver.detect(fake_driver.env(86, 86, 90, CUDA_VISIBLE_DEVICES=visible))
    assert shown(found) == expected
    assert found.problem is None


def test_both_libraries_give_a_gpus_name(fake_driver):
    found = driver.detect(fake_driver.env(86, 86, FAKE_NAME="Card", CUDA_VISIBLE_DEVICES="1"))
    assert [(gpu.index, gpu.name) for gpu in found.gpus] == [(0, "Card"), (None, "Card")]


def uuid(prefix, number):
    return f"{prefix}-00000000-0000-0000-0000-{number:012x}"


def test_mig_slices_have_their_own_identity_and_their_gpu_is_not_hidden(fake_driver):
    found = driver.detect(fake_driver.env(90, 80, FAKE_SLICES_1="2"))
    assert [(gpu.index, gpu.uuid, gpu.parent) for gpu in found.gpus] == [
        (0, uuid("GPU", 0), None),
        (1, uuid("MIG", 0x101), uuid("GPU", 1)),
        (2, uuid("MIG", 0x201), uuid("GPU", 1)),
    ]


def test_a_slice_accounts_only_for_its_own_gpu(fake_driver):
    slices = {"FAKE_SLICES_0": "2", "FAKE_SLICES_1": "2"}
    found = driver.detect(fake_driver.env(80, 80, CUDA_VISIBLE_DEVICES="3", **slices))
    assert [(gpu.index, gpu.uuid) for gpu in found.gpus] == [
        (0, uuid("MIG", 0x201)),
        (None, uuid("GPU", 0)),
    ]


def test_before_cuda_11_4_only_whole_gpus_have_an_identity(fake_driver):
    env = fake_driver.env(80, 80, cuda=11020, kind="before-11.4", FAKE_SLICES_1="2")
    found = driver.detect(env)
    assert [(gpu.index, gpu.uuid) for gpu in found.gpus] == [
        (0, uuid("GPU", 0)),
        (1, None),
        (2, None),
    ]


def test_an_old_driver_needs_only_count_capability_and_version(fake_driver):
    found = driver.detect(fake_driver.env(70, cuda=11040, kind="essentials"))
    assert shown(found) == [(0, "7.0")]
    assert (str(found.cuda), found.problem) == ("11.4", None)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("hang", "within 3 s"),
        ("crash", "Segmentation"),
        (34, "stub"),
        (803, "kernel module"),
        (999, "999"),
    ],
)
def test_a_broken_driver_is_reported_and_nvml_still_shows_the_gpu(fake_driver, fault, words):
    found = driver.detect(fake_driver.env(89, fault=fault, GRIDKIT_DRIVER_TIMEOUT="3"))
    assert words in found.problem.message
    assert found.problem.subject.endswith("libcuda.so.1")
    assert shown(found) == [(None, "8.9")]
