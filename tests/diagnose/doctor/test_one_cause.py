import pytest

from tests.diagnose.doctor.packages import install, wheel, write

PRESENT = "namespace at { void present() {} }"


@pytest.fixture(scope="module")
def built(workshop):
    """The bytes of a stand-in for torch's library, and of extensions for it."""
    folder = workshop.folder / "one cause"
    needs = {n: workshop.library(folder / n) for n in ("libcudart.so.12", "libav.so.5")}

    def extension(name, function, *libraries):
        source = f"namespace at {{ void {function}(); }} void f() {{ at::{function}(); }}"
        flags = [needs[library] for library in libraries]
        return workshop.library(folder / name, source, flags=flags).read_bytes()

    return {
        "torch": workshop.library(folder / "libtorch.so", PRESENT).read_bytes(),
        "fine": extension("a.so", "present"),
        "stale": extension("b.so", "gone", "libcudart.so.12"),
        "other cuda": extension("c.so", "present", "libcudart.so.12"),
        "ffmpeg": extension("d.so", "present", "libav.so.5"),
    }


@pytest.fixture(autouse=True)
def torch(site, built):
    version = "__version__ = '2.9.1+cu130'\ncuda = '13.0'"
    files = {"torch/version.py": version, "torch/lib/libtorch.so": built["torch"]}
    install(site, "torch", files, version="2.9.1+cu130")


def test_another_torch_is_one_error_and_every_binary_is_listed(site, built, doctor, tmp_path):
    kinds = {"a.so": "stale", "b.so": "stale", "c.so": "other cuda"}
    for package in ("ops", "more"):
        write(site / package, {name: built[kind] for name, kind in kinds.items()})
    verdict = doctor("ops", "more", "--python", tmp_path / "env", "--gpu=8.0")
    assert verdict.codes() == ["torch_abi"] * 2
    assert "ops: a.so: the binary was built against another torch" in verdict.said("torch_abi")
    assert "Likewise b.so and c.so." in verdict.said("torch_abi")
    assert [item["runs"] for item in verdict["extensions"]] == [{"8.0": "no"}] * 6


def test_two_causes_stay_two(site, built, ask):
    write(site / "ops", {"a.so": built["stale"], "b.so": built["ffmpeg"], "c.so": built["ffmpeg"]})
    assert [finding["code"] for finding in ask("ops")] == ["torch_abi", "system_library"]


@pytest.mark.parametrize(
    ("name", "kind", "pin", "code", "wanted"),
    [
        ("torchaudio", "stale", "2.5.1", "torch_abi", "2.9.1"),
        ("torchvision", "other cuda", "2.9.1", "cuda_version_mismatch", "0.24.1"),
        ("torchvision", "fine", "2.8.0", "package_mismatch", "0.24.1"),
    ],
)
def test_a_companion_gets_the_release_for_this_torch(
    site, built, ask, tmp_path, name, kind, pin, code, wanted
):
    files = {f"{name}/_C.so": built[kind], f"{name}/video.so": built["ffmpeg"]}
    install(site, name, files, requires=f"torch (=={pin})")
    archive = wheel(tmp_path / f"{name}-1-py3-none-any.whl", files, requires=f"torch=={pin}")
    for target in (name, archive):
        (finding,) = ask(target)
        assert (finding["code"], finding["severity"]) == (code, "error")
        index = "https://download.pytorch.org/whl/cu130"
        assert finding["fix"].endswith(f"--no-deps {name}=={wanted} --index-url {index}")


def test_back_ends_that_are_not_needed_are_no_error(site, built, ask):
    files = {f"torio/lib/libtorio_ffmpeg{number}.so": built["ffmpeg"] for number in (4, 5)}
    install(site, "torchaudio", files, requires="torch==2.9.1")
    write(site / "codec", {"libcore5.so": built["ffmpeg"], "libcore6.so": built["fine"]})
    assert [finding["severity"] for finding in ask("torchaudio", "codec")] == ["note"] * 2
