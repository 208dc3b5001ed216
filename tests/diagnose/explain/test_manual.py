from gridkit.base.findings import Code
from gridkit.cli import main
from gridkit.diagnose.causes import Cause
from gridkit.diagnose.explain import rules
from gridkit.diagnose.explain.rule import Rule
from tests.diagnose.explain.examples import findings
from tests.support.samples import assert_sample, read_sample


def test_the_sample_of_explain(tmp_path, capsys):
    log = tmp_path / "build.log"
    log.write_text(read_sample("troubleshooting.md", "log"))
    assert main(["explain", str(log)]) == 1
    assert_sample("troubleshooting.md", "explain", capsys.readouterr().out)


def test_the_rule_in_the_recipe_explains_its_example(monkeypatch):
    names = {"Rule": Rule, "Cause": Cause, "Code": Code}
    (rule,) = eval(f"[{read_sample('diagnoses.md', 'rule')}]", names)
    monkeypatch.setattr(rules, "RULES", [*rules.RULES, rule])
    ((line, words),) = rule.examples
    (finding,) = findings(line)
    assert words in finding.message
    assert findings(rule.harmless[0]) == []
