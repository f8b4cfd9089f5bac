"""Personal data and keys. Patterns find them, and libraries check digits and formats. Names are not found."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from mixtune.redaction import MASK, redact

_EMAIL = re.compile(r"(?<![\w.+-])[\w.+-]{1,64}@(?:[\w-]{1,63}\.){1,8}[A-Za-z]{2,24}\b")
_CARD = re.compile(r"(?<![\w.])[3-6]\d{3}(?:[ -]?\d){11,12}(?![\w]|\.\d)")
_IBAN = re.compile(r"\b[A-Z]{2}\d\d(?: ?[A-Z\d]{4}){2,7}(?: ?[A-Z\d]{1,3})?\b")
_SSN = re.compile(r"(?<![\w-])\d{3}-\d\d-\d{4}(?![\w-])")
_PHONE = re.compile(r"(?<![\w+])(?:\+\d[\d ().-]{6,18}\d|(?:\(\d{3}\) ?|\b\d{3}[.-])\d{3}[.-]\d{4})(?![\w=])")
_TOKEN = re.compile(r"[\w.:/@+=-]{20,}|\b\w{1,20}://\S{1,200}@")
_KEY_BODY = re.compile(r"PRIVATE KEY( BLOCK)?-----.*?(-----END[ A-Z]*-----|$)", re.DOTALL)
# Forms that detect-secrets lacks.
_MORE_KEYS = {
    "Google API Key": r"AIza[\w-]{35}",
    "Bearer Token": r"Bearer (?=\S*\d)[\w.=-]{20}",
    "AWS Secret Key": r"(?i)secret_access_key\W{1,5}[\w/+]{40}",
    "Basic Auth Credentials": r"://:[^\s@/]+@",
}


class Found(NamedTuple):
    kind: str
    what: str
    start: int
    end: int


@functools.cache
def _key_patterns() -> list[tuple[str, re.Pattern[str]]]:
    """Those of detect-secrets' plugins that know a key by its form. None of them calls out."""
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class
    from detect_secrets.plugins.base import RegexBasedDetector

    # These also match ordinary words and addresses.
    loose = ("Public IP (ipv4)", "Artifactory Credentials", "Telegram Bot Token")
    plugins: Any = get_mapping_from_secret_type_to_class().items()
    chosen = sorted((name, kind) for name, kind in plugins if issubclass(kind, RegexBasedDetector))
    known = [(name, pattern) for name, kind in chosen if name not in loose for pattern in kind().denylist]
    return known + [(name, re.compile(pattern)) for name, pattern in _MORE_KEYS.items()]


def _is_phone(text: str) -> bool:
    import phonenumbers

    try:
        number = phonenumbers.parse(text, "US")
    except phonenumbers.NumberParseException:
        return False
    # A sum can begin with a plus too.
    return phonenumbers.is_valid_number(number) if text[0] == "+" else phonenumbers.is_possible_number(number)


def find(text: str) -> Iterator[Found]:
    from stdnum import iban, luhn
    from stdnum.us import ssn

    for what, pattern, is_one in (
        ("email address", _EMAIL, bool),
        ("phone number", _PHONE, _is_phone),
        ("card number", _CARD, lambda digits: luhn.is_valid(re.sub("[ -]", "", digits))),
        ("IBAN", _IBAN, iban.is_valid),
        ("social security number", _SSN, ssn.is_valid),
    ):
        yield from (Found("personal", what, *x.span()) for x in pattern.finditer(text) if is_one(x[0]))
    yield from (Found("secret", "Private Key", *match.span()) for match in _KEY_BODY.finditer(text))
    for token in _TOKEN.finditer(text):
        if token[0].rstrip(".").isalpha() and len(token[0]) > 21:  # Such as DNA, whose ACCA begins a key too.
            continue
        # Some patterns need the name that the key is given to.
        around = text[max(0, token.start() - 40) : token.start()] + token[0][:400] + text[token.end() :][:1]
        before = min(token.start(), 40)
        named = (name for name, x in _key_patterns() if (m := x.search(around)) and m.end() > before)
        if service := next(named, "access token" if redact(token[0]) != token[0] else None):
            yield Found("secret", service, *token.span())


def masked(text: str) -> str:
    parts, end = [], 0
    for found in sorted(find(text), key=lambda found: found.start):
        parts += [text[end : found.start], MASK] if found.start >= end else []
        end = max(end, found.end)
    return "".join(parts) + text[end:]


def shown(text: str) -> str:
    """Where one key was found, there may be others that were not."""
    return (
        "(It has a key, and is not shown.)" if any(x.kind == "secret" for x in find(text)) else masked(text)
    )
