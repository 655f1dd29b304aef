"""Replacing e-mail addresses, phone numbers, IP addresses and secret keys. RE2 matches in linear time."""

import pyarrow as pa
import pyarrow.compute as pc

from lakemill.storage.hashing import digest
from lakemill_etl.curation import phones

_KEYS = (
    r"(?:AKIA|ASIA)[0-9A-Z]{16}\b",  # AWS
    r"gh[pousr]_[0-9A-Za-z]{30,}|github_pat_\w{40,}|glpat-[\w-]{20,}",
    r"xox[abeprs]-[0-9A-Za-z-]{10,}",  # Slack
    r"AIza[\w-]{35}",  # Google
    r"[sr]k_(?:live|test)_[0-9A-Za-z]{16,}",  # Stripe
    r"sk-(?:(?:proj|ant|svcacct)-[\w-]{20,}|[0-9A-Za-z]{20,})",  # OpenAI, Anthropic
    r"(?:hf|npm)_[0-9A-Za-z]{30,}|pypi-AgE[\w-]{40,}",
    r"eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}",  # JSON Web Tokens
)
_PEM = r"-----{} [A-Z ]*PRIVATE KEY(?: BLOCK)?-----"
_PEM_LINES = r"(?:(?:\s|\\n)+(?:[\w+/=]{16,}|(?:Proc-Type|DEK-Info|Version): [^\n\\]{1,80}))+"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_HEX = r"[0-9A-Fa-f]{1,4}"
# A shortened address must start as routed and local ones do, or slices and C++ names would match.
_IPV6 = rf"(?:{_HEX}:){{7}}{_HEX}|(?:[23][0-9A-Fa-f]|[Ff][C-Ec-e])[0-9A-Fa-f]{{2}}(?:(?::{_HEX})+:|:)(?::{_HEX})+"
_INTERNATIONAL = (
    r"\d{0,2}[ .-]?\(\d{1,4}\)[ .-]?\d(?:[ .-]?\d){4,9}",
    r"\d{0,2}[ .-]?\d{1,4}[ -]\d(?:[ -]?\d){5,10}",
    r"\d{9,14}|\d{0,2} \d{7,11}|\d{0,2}(?:\.\d{1,4}){3,5}",
)
_NATIONAL = (
    r"(?:1[ .-])?(?:\(\d{3}\) ?\d{3}[ .-]|\d{3}-\d{3}-|\d{3}\.\d{3}\.)\d{4}",  # North America
    r"0[1-9]\d{0,2}-\d{3,4}-\d{4}|0[1-9]\d \d{4} \d{4}|0[1-9]\d{3} \d{6}",  # with a trunk zero
)


def _standing_alone(number: str, joints: str, label: str) -> list[tuple[str, str, str]]:
    """Make the rules that replace a number unless it is part of a longer one.

    RE2 cannot look around, so a character on each side is matched too. Neighbours share one, hence two passes.
    """
    pattern = rf"(^|[^\w{joints}])(?:{number})($|[^\w{joints}]|[{joints}]$|[{joints}]\D)"
    return [(number, pattern, rf"\1{label}\2")] * 2


_RULES = (  # a quick test that most texts fail, the pattern, and what replaces it
    ("PRIVATE KEY", rf"{_PEM.format('BEGIN')}{_PEM_LINES}(?:[\w\s+/=\\]{{0,40}}{_PEM.format('END')})?", "[SECRET]"),
    (None, rf"\b(?:{'|'.join(_KEYS)})", "[SECRET]"),
    (None, r"(?i)(secret_?(?:access_?)?key[\"']? ?[=:] ?[\"']?)[\w+/]{32,}", r"\1[SECRET]"),
    ("@", r"[\w.%+\x{C0}-\x{24F}-]+@(?:[\w\x{C0}-\x{24F}-]+\.)+[A-Za-z]{2,}", "[EMAIL]"),
    ("::|:[0-9A-Fa-f]{1,4}:", rf"\b(?:{_IPV6})\b", "[IP]"),
    (r"\+[1-9]", rf"\B\+[1-9](?:{'|'.join(_INTERNATIONAL)})\b", "[PHONE]"),
    *_standing_alone(_IPV4, ".", "[IP]"),
    *_standing_alone("|".join(_NATIONAL), ".-", "[PHONE]"),
)
# Every redacted shard is stored under this hash. A new rule goes where `phones` is, and shows in `text_id`.
VERSION = digest(_RULES)[:12]


def text_version(redacting: bool) -> str:
    """Name the patterns that rewrite every text. With a row's doc_id and `text_id`, they determine its text."""
    return VERSION if redacting else "verbatim"


def redact(texts: pa.Array | pa.ChunkedArray) -> pa.Array:
    redacted = by_patterns(texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts)
    if not (suspects := phones.may_hold_one(texts)).any():
        return redacted
    changed = pa.array(map(phones.redact, redacted.filter(suspects).to_pylist()), redacted.type)
    return pc.replace_with_mask(redacted, suspects, changed)


def by_patterns(texts: pa.Array) -> pa.Array:
    for hint, pattern, replacement in _RULES:
        if hint is None:
            texts = pc.replace_substring_regex(texts, pattern, replacement)
        elif pc.any(suspects := pc.match_substring_regex(texts, hint)).as_py():
            changed = pc.replace_substring_regex(pc.if_else(suspects, texts, None), pattern, replacement)
            texts = pc.coalesce(changed, texts)
    return texts
