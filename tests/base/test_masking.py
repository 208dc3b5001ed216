import pytest

from gridkit.base.masking import masked, stripped


@pytest.mark.parametrize(
    ("text", "shown", "usable"),
    [
        ("https://me:se@cret@h/a.git@v1", "https://****@h/a.git@v1", "https://h/a.git@v1"),
        ("https://me:se/cret@h:1/a", "https://****@h:1/a", "https://h:1/a"),
        ("'git+https://secret@h/a'", "'git+https://****@h/a'", "'git+https://h/a'"),
        ("ssh://git:secret@h/a", "ssh://git@h/a", "ssh://git@h/a"),
        ("http://h/a?ref=1&sig=secret#b", "http://h/a?ref=1&****#b", "http://h/a?ref=1#b"),
        ("refused')': /a.zip?secret", "refused')': /a.zip?****", "refused')': /a.zip"),
        ("--proxy me:secret@h:1", "--proxy ****@h:1", "--proxy h:1"),
        ("https://h/t/ab-0123456789abcdef/x", "https://h/t/****/x", "https://h/t/****/x"),
        ("with ghp_" + "a1" * 18, "with ****", "with ****"),
    ],
)
def test_a_secret_is_left_out(text, shown, usable):
    assert (masked(text), stripped(text), masked(shown)) == (shown, usable, shown)


@pytest.mark.parametrize(
    "text",
    [
        "git+https://h:8080/a.git@main#subdirectory=ops",
        "git+ssh://git@h/a@v1",
        "file:///home/me@lab/a",
        "https://h/a, or write to me@h",
        "int y = x/2?a:b;",
    ],
)
def test_the_rest_stays(text):
    assert masked(text) == stripped(text) == text
