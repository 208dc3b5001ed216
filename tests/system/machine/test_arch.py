import itertools
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gridkit.base.findings import UsageError
from gridkit.system.machine import releases, torch_archs
from gridkit.system.machine.arch import (
    Arch,
    archs,
    format_list,
    parse_list,
    torch_accepts,
    torch_reads,
)
from gridkit.system.python import interpreter


def normal(text):
    return format_list(parse_list(text).expand(archs(75, 80, 120)))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("8.6", "8.6"),
        ("12.0;8.6;10.0", "8.6;10.0;12.0"),
        ("8.0,8.6", "8.0;8.6"),
        (" 8.0;  8.6\t9.0\n", "8.0;8.6;9.0"),
        ("8.0\u00a08.6", "8.0;8.6"),
        ('"8.0;8.6"', "8.0;8.6"),
        ("'8.0', \u201c8.6\u201d", "8.0;8.6"),
        ("8.6;\r", "8.6"),
        ("8.6;8.6+PTX;86", "8.6+PTX"),
        ("86 sm_90 SM_100 120+ptx", "8.6;9.0;10.0;12.0+PTX"),
        ("8.6 +PTX", "8.6+PTX"),
        ("9.0a;9.0;sm_100f", "9.0;9.0a;10.0f"),
        ("Ampere", "8.0;8.6+PTX"),
        ("ampere+tegra,Hopper", "8.7;9.0+PTX"),
        ("Rubin", "10.7+PTX"),
        ("sm_107a", "10.7a"),
        ("All", "7.5;8.0;12.0"),
        ("all+PTX 9.0a", "7.5;8.0;9.0a;12.0+PTX"),
    ],
)
def test_lists_as_people_type_them(typed, meant):
    assert normal(typed) == meant


@pytest.mark.parametrize("blank", ["", " \r\n", '""', "native"])
def test_a_blank_list_asks_for_detection(blank):
    assert parse_list(blank) is None


@pytest.mark.parametrize(
    "entry",
    ["8", "12", "8.6.1", "8.60", "8.6a", "9.0f", "9.0b", "rtx4090", "8.6+", "-8.6", "native"],
)
def test_anything_else_is_refused_by_name(entry):
    with pytest.raises(UsageError) as error:
        parse_list(f"7.5;{entry}")
    assert repr(entry) in str(error.value)


def test_separators_alone_are_refused():
    with pytest.raises(UsageError, match="names no architecture"):
        parse_list(";,")


@given(st.text("0189.;, af+PTXsm_'", max_size=12))
def test_any_text_is_refused_or_has_a_stable_normal_form(text):
    try:
        request = parse_list(text)
    except UsageError:
        return
    assert request is None or parse_list(format_list(request.targets)) == request


def torch_flags(monkeypatch, text):
    from torch.utils.cpp_extension import _get_cuda_arch_flags

    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", text)
    try:
        return _get_cuda_arch_flags()
    except ValueError:
        return None


@pytest.fixture
def recent_torch():
    pytest.importorskip("torch", minversion="2.9")


def test_the_table_has_all_that_the_installed_torch_knows(recent_torch):
    installed = torch_archs.installed()
    assert installed.names is not torch_archs.NEWEST.names, "torch's source was not understood"
    assert installed.entries is not torch_archs.NEWEST.entries, "torch's source was not understood"
    assert installed.names.items() <= torch_archs.NEWEST.names.items()
    assert installed.entries <= torch_archs.NEWEST.entries


def test_the_table_is_that_of_torch_2_14():
    """CI names an environment with that torch in GRIDKIT_TEST_PYTHON."""
    found = interpreter.examine(os.environ.get("GRIDKIT_TEST_PYTHON"))
    if not (found.torch and found.torch.version.startswith("2.14.")):
        pytest.skip("needs torch 2.14")
    theirs = torch_archs.read(found.torch_folder)
    assert theirs.entries is not torch_archs.NEWEST.entries, "torch's source was not understood"
    assert list(theirs.names.items()) == list(torch_archs.NEWEST.names.items())
    assert theirs.entries == torch_archs.NEWEST.entries


def test_names_mean_what_they_mean_to_torch(monkeypatch, recent_torch):
    for name in torch_archs.installed().names:
        expected = torch_flags(monkeypatch, name)
        assert expected
        assert torch_flags(monkeypatch, normal(name)) == expected, name


def test_torch_accepts_exactly_what_gridkit_says_it_does(monkeypatch):
    builder = torch_archs.installed()
    for known, suffix in itertools.product(releases.KNOWN_ARCHS, ("", "a", "f")):
        arch = Arch(known.major, known.minor, suffix)
        assert torch_accepts(arch, builder) == bool(torch_flags(monkeypatch, str(arch))), arch


@pytest.mark.parametrize(
    "typed",
    [
        *torch_archs.NEWEST.names,
        *("8.0 8.6+PTX;Hopper", "8.0,8.6", "8.6;", "86", "8.6+ptx", "10.7a+PTX"),
        *("ampere", "Ampere+PTX", "Ampere+Tegra+PTX", "All"),
    ],
)
def test_torch_reads_exactly_the_lists_that_gridkit_says_it_does(monkeypatch, typed):
    assert torch_reads(typed, torch_archs.installed()) == bool(torch_flags(monkeypatch, typed))


def test_without_a_torch_to_read_the_newest_decides(tmp_path):
    assert torch_archs.read(None) == torch_archs.read(tmp_path) == torch_archs.NEWEST
    assert torch_accepts(Arch(10, 7, "a")) and torch_reads("Rubin")
    assert not torch_accepts(Arch(10, 7, "f")) and not torch_accepts(Arch(10, 1))
