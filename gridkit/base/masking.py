"""Keeps passwords and tokens out of all that gridkit prints or stores."""

import re

_STARS = "****"
# A login ends at the last @ before the path. But people also leave a / in a password unescaped.
_LOGIN = re.compile(
    r"(?P<before>\b(?P<scheme>[a-zA-Z][\w+.-]{0,20})://|--proxy[= ])"
    r"(?P<login>[^\s/]+|[\w.%+-]+:(?!\d*/)[^\s@,]*)@"
)
# Also without a scheme, as pip's retries name only the path.
_QUERY = re.compile(r"""(?P<path>(?:://|(?<![^\s"'(])/)[^\s?"'<>]*)\?(?P<query>\w[^\s#"'<>]*)""")
# These choose what is downloaded. Any other part of a query may be a signature or a token.
_HARMLESS = ("at", "download", "format", "id", "path", "raw", "ref", "sha", "version")
# conda's place for a token, and the tokens of GitHub, GitLab, Hugging Face and PyPI.
_TOKEN = re.compile(
    r"(?<=/t/)[a-zA-Z0-9-]{16,}(?=/)"
    r"|\b(?:gh[pousr]_|github_pat_|glpat-|pypi-Ag)[\w-]{20,}|\bhf_[a-zA-Z]{34}\b"
)


def _without(text: str, mark: str) -> str:
    def login(found: re.Match[str]) -> str:
        # Over HTTP, a token often takes the place of the user's name.
        is_ssh = (found["scheme"] or "").endswith("ssh")
        shown = found["login"].partition(":")[0] if is_ssh else mark
        return found["before"] + (f"{shown}@" if shown else "")

    def query(found: re.Match[str]) -> str:
        parts = (
            part if part.partition("=")[0] in _HARMLESS else mark
            for part in found["query"].split("&")
        )
        kept = "&".join(dict.fromkeys(filter(None, parts)))
        return found["path"] + (f"?{kept}" if kept else "")

    return _TOKEN.sub(_STARS, _QUERY.sub(query, _LOGIN.sub(login, text)))


def masked(text: str) -> str:
    """For showing: stars stand for each secret."""
    return _without(text, _STARS)


def stripped(text: str) -> str:
    """For using again: a URL without its login still works with ~/.netrc."""
    return _without(text, "")
