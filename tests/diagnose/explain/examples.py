"""The examples that stand beside the rules."""

import io

from gridkit.diagnose.explain.engine import explain
from gridkit.diagnose.explain.noise import NOISE
from gridkit.diagnose.explain.rules import RULES


def examples_of(rule):
    """Each with the words that its finding must have."""
    return [(example, "") if isinstance(example, str) else example for example in rule.examples]


EXAMPLES = [(rule, text, words) for rule in RULES for text, words in examples_of(rule)]
HARMLESS = [text for rule in RULES for text in rule.harmless]
HARMLESS += [text for rule in NOISE for text in rule.examples]


def explained(text):
    return explain(io.BytesIO(text.encode()))


def findings(text):
    return [finding for finding, _ in explained(text).findings]


def codes(text):
    return [finding.code for finding in findings(text)]
