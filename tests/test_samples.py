"""The helper that compares the manual's samples with real output."""

import pytest

from tests.support.samples import assert_excerpt, assert_sample, matches


@pytest.mark.parametrize(
    ("sample", "output", "expected"),
    [
        ("took ... s\n", "took 1.5 s  \n", True),
        ("first\n...\nlast\n", "first\na\n\nb\nlast", True),
        ("first\n  ...\nlast\n", "first\nlast\n", True),
        ("took ... s\n", "took 1\n2 s\n", False),
        ("first\n", "first\nmore\n", False),
        ("last\n", "more\nlast\n", False),
        ("a.c\n", "abc\n", False),
    ],
)
def test_only_dots_stand_for_other_text(sample, output, expected):
    assert matches(sample, output) is expected


def test_a_sample_is_found_by_its_name(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "<!-- sample: a -->\n```\none\n```\n\n<!-- sample: b -->\n\n```text\ntwo\n```\n"
    )
    assert_sample(page, "a", "one\n")
    assert_sample(page, "b", "two\n")
    with pytest.raises(AssertionError, match="but the output is"):
        assert_sample(page, "a", "two\n")
    with pytest.raises(AssertionError, match="found 0"):
        assert_sample(page, "c", "one\n")


def test_an_excerpt_may_start_and_end_anywhere(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- sample: a -->\n```\ntwo\n```\n")
    assert_excerpt(page, "a", "one\ntwo\nthree\n")
    with pytest.raises(AssertionError, match="not part of"):
        assert_excerpt(page, "a", "one\nthree\n")
