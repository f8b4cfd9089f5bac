"""Keep credentials out of arguments, the console and everything stored."""

import functools
import os
import re
from urllib.parse import unquote

_SECRET_NAME = re.compile(
    r"(^|[._-])(token|secret|password|passwd|api[_-]?key|secret[_-]key|access[_-]key([_-]id)?)$",
    re.IGNORECASE,
)
# Tokenizers name their special tokens this way, and those are not secrets.
_SPECIAL_TOKEN = re.compile(r"(^|[.-])(bos|eos|pad|unk|sep|cls|mask|end|start|stop)[_-]token$")
_URL_PASSWORD = re.compile(r"(?<=://)([^/\s:@]*):([^/\s]+)@")
_KNOWN_SHAPES = re.compile(r"\b(hf_[A-Za-z0-9]{30,}|(AKIA|ASIA)[A-Z0-9]{16}|sk-[A-Za-z0-9_-]{32,})\b")
# Shorter values, such as the dummy key "testing", would match ordinary text.
_SHORTEST = 8


@functools.lru_cache(maxsize=1)
def _secrets(environment: tuple[tuple[str, str], ...]) -> list[str]:
    found = []
    for name, value in environment:
        if _SECRET_NAME.search(name):
            found.append(value)
        for _, password in _URL_PASSWORD.findall(value):
            found += [password, unquote(password)]
    return sorted((value for value in found if len(value) >= _SHORTEST), key=len, reverse=True)


def redact(text: str) -> str:
    """`text` with the environment's secrets, passwords in URLs and well-known token shapes masked."""
    for secret in _secrets(tuple(os.environ.items())):
        text = text.replace(secret, "***")
    return _KNOWN_SHAPES.sub("***", _URL_PASSWORD.sub(r"\1:***@", text))


def is_credential(key: str, value: str) -> bool:
    named = _SECRET_NAME.search(key) and not _SPECIAL_TOKEN.search(key) and value not in ("", "null")
    # `max_new_token=64` is a slip of the pen.
    is_count = key.endswith("token") and value.isdigit() and len(value) < _SHORTEST
    return bool(named and not is_count) or redact(value) != value
