from gridkit.cli import main
from tests.support.samples import assert_sample


def test_the_sample_of_the_doctor(workshop, tmp_path, capsys, monkeypatch):
    site = workshop.environment(tmp_path / "env", version="2.9.0+cu130")
    workshop.library(site / "chamfer/_C.so", archs=["8.0"])
    monkeypatch.setenv("COLUMNS", "100")
    command = "doctor chamfer --gpu 8.6,9.0 --driver 580.65"
    assert main([*command.split(), "--python", str(tmp_path / "env")]) == 1
    assert_sample("troubleshooting.md", "doctor", capsys.readouterr().out)
