import pytest
from hypothesis import given
from hypothesis import strategies as st

from gridkit.errors import UsageError
from gridkit.toolchain import releases
from gridkit.toolchain.arch import _NAMES, Arch, archs, format_list, parse_list, torch_accepts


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


@pytest.mark.parametrize("name", _NAMES)
def test_names_mean_what_they_mean_to_torch(name, monkeypatch, recent_torch):
    expected = torch_flags(monkeypatch, name.title())
    assert expected
    assert torch_flags(monkeypatch, normal(name)) == expected


def test_torch_accepts_what_gridkit_says_it_does(monkeypatch, recent_torch):
    for arch in [*releases.KNOWN_ARCHS, Arch(9, 0, "a"), Arch(12, 0, "f")]:
        if torch_accepts(arch):
            assert torch_flags(monkeypatch, str(arch)), arch
    assert not torch_accepts(Arch(12, 0, "f"))
    assert not torch_accepts(Arch(10, 1))
