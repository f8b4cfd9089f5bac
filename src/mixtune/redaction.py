"""Keep credentials out of arguments, the console and everything stored.

`public` gives the form in which a config's value is stored. `redact` masks secrets in any text.
"""

import functools
import json
import os
import re
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"
_HIDDEN = "MIXTUNE_HIDDEN"  # What `hide` was given. It is in the environment, so that children know it too.

_SECRET_NAME = re.compile(
    r"(^|[._-])(token|secret|password|passwd|api[_-]?key|secret[_-]key|access[_-]key([_-]id)?)$",
    re.IGNORECASE,
)
# Tokenizers name their special tokens this way, and those are not secrets.
_SPECIAL_TOKEN = re.compile(r"(^|[.-])(bos|eos|pad|unk|sep|cls|mask|end|start|stop)[_-]token$")
_URL_PASSWORD = re.compile(r"(?<=://)([^/\s:@]*):([^/\s?]+)@")
_KNOWN_SHAPES = re.compile(r"\b(hf_[A-Za-z0-9]{30,}|(AKIA|ASIA)[A-Z0-9]{16}|sk-[A-Za-z0-9_-]{32,})\b")
# Shorter values, such as the dummy key "testing", would match ordinary text.
_SHORTEST = 8

# A password may hold a slash, and a path a space.
_URL = re.compile(
    r"(?P<scheme>[\w+:.-]+://)(?P<user>[^/?#\s]*@|[^/?#:\s]+:(?!\d+/)[^?#\s]*@)?(?P<place>[^?#\n]*)"
    r"(?P<query>[?#].*)?",
    re.DOTALL,
)
_OPEN_KEYS = re.compile(r"\.(args|transform_args|environment|extra_body|vllm|tags|judge\.inference)\.(.*)")
# Functions that fetch data or call a service. Of their text, only what reads as plain words is stored.
_FETCHING = re.compile(
    r"((pipeline\.stages\.)?[\w-]+\.)?"  # On the command line, a pipeline's stage may come first.
    r"(mixture\.sources\.[^.]+|mixture\.score|inference\.(data|scoring))\.(transform_)?args\b"
)
_TELLING = (
    "secrets?|pass(word|wd|phrase)?|pwd|pat|pin|auth(orization)?|cred(s|entials?)?|sig(nature)?|cookies?"
)
_TELLING += "|token|sas|bearer|apikey|dsn"
_SUSPECT = f"{_TELLING}|keys?|headers?|session|storage|conn(ection)?"
# Names that have such a word in another sense: text_key, pass_k, token_pattern.
_HARMLESS_NAME = re.compile(
    r"(?i)(\w*(text|label|prompt|answer|input|output|target|question|response|sort)s?_?keys?"
    r"|\w+_(k|pattern|type|count|limit|length|size|rate|field|column))"
)
_PLAIN_FORM = re.compile(r"\d{4}-\d\d-\d\d[T ][\d:.+Z-]+|[\w-]{2,20}/[^\W_]{1,12}([._-][^\W_]{1,12})*")
_PLAIN_WORD = re.compile(r"\w{1,4}|\d{5,8}|[A-Z]{5,12}|([A-Z]?[a-z]{2,14})([A-Z][a-z]{2,14}){0,3}([A-Z]\d?)?")


@functools.lru_cache(maxsize=1)
def _secrets(environment: tuple[tuple[str, str], ...]) -> list[str]:
    found = []
    for name, value in environment:
        if _SECRET_NAME.search(name):
            found.append(value)
        for _, password in _URL_PASSWORD.findall(value) if name != _HIDDEN else ():
            found += [password, unquote(password)]
    return sorted((value for value in found if len(value) >= _SHORTEST), key=len, reverse=True)


def _without_known(text: str) -> str:
    for secret in _secrets(tuple(os.environ.items())):
        text = text.replace(secret, MASK)
    return _KNOWN_SHAPES.sub(MASK, _URL_PASSWORD.sub(rf"\1:{MASK}@", text))


def redact(text: str) -> str:
    """`text` without the config's and the environment's secrets, URLs' passwords and well-known tokens."""
    for secret, masked in json.loads(os.environ.get(_HIDDEN, "[]")):
        text = text.replace(secret, masked)
    return _without_known(text)


def is_credential(key: str, value: str) -> bool:
    """Whether the value belongs in an environment variable. A signed URL has no such place."""
    named = _SECRET_NAME.search(key) and not _SPECIAL_TOKEN.search(key) and value not in ("", "null")
    # `max_new_token=64` is a slip of the pen.
    is_count = key.endswith("token") and value.isdigit() and len(value) < _SHORTEST
    unsigned = re.sub(r"(https?://[^?\s]*)\?\S*", r"\1", value)
    return bool(named and not is_count) or _without_known(unsigned) != unsigned


def _says(words: str, name: str) -> bool:
    parts = re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    is_harmless = _SPECIAL_TOKEN.search(name) or _HARMLESS_NAME.fullmatch(name)
    return not is_harmless and any(re.fullmatch(words, part, re.IGNORECASE) for part in parts)


def _is_plain(text: str) -> bool:
    if re.search(
        rf"(?i)secret|passw|^(bearer|basic) \S+$|\b({_SUSPECT})['\"]?\s*[=:]", text.replace("_", " ")
    ):
        return False
    words = re.findall("[A-Za-z0-9]+", text)
    return bool(_PLAIN_FORM.fullmatch(text)) or all(map(_PLAIN_WORD.fullmatch, words))


def _of_url(url: re.Match[str], is_argument: bool, found: dict[str, str]) -> str:
    """Any part of a web address's query may be what grants access."""
    is_web, user = bool(re.search("(http|ftp)s?://", url["scheme"])), url["user"] or ""
    if user and (is_web or ":" in user or not _is_plain(user)):
        found |= {f"//{user}": f"//{MASK}@", user[:-1]: MASK}
        user = f"{MASK}@"

    def masked(part: re.Match[str]) -> str:
        mark, name, value = part[1], part[2] or "", part[3]
        is_secret = _says(_SUSPECT, name) or not _is_plain(value)
        if not value or not (is_web or (name and is_secret)):  # Elsewhere `?` is a glob's.
            return part[0]
        for spelling in (value, unquote(value), quote(unquote(value), safe="/:@")):
            found.update(
                {mark + name + spelling: mark + name + MASK} | ({spelling: MASK} if is_secret else {})
            )
        return mark + name + MASK

    def hidden(part: re.Match[str]) -> str:
        found[part[2]] = MASK
        return part[1] + MASK

    # A connection string has its settings after semicolons, and some services take their key in the path.
    place = re.sub(rf"(?i)(;[^;=]*(?:{_SUSPECT})=)([^;]+)", hidden, url["place"])
    if is_argument:
        place = re.sub(r"(/)((?=[\w:-]*\d)[\w:-]{16,})(?=/|$)", hidden, place)
    query = re.sub(r"([?&#])([\w.\[\]-]+=(?!=|$))?([^&#]*)", masked, url["query"] or "")
    return url["scheme"] + user + place + query


def _public(value: Any, key: str, found: dict[str, str]) -> Any:
    """`found` gets each text that messages must not show, with what they show instead."""
    if isinstance(value, dict):
        return {name: _public(item, f"{key}.{name}".lstrip("."), found) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_public(item, f"{key}.{at}", found) for at, item in enumerate(value)]
    own_name = match[2] if (match := _OPEN_KEYS.search(key)) else ""
    if not isinstance(value, str):
        return MASK if type(value) is int and _says("pin|pass(word)?|pwd|secret", own_name) else value
    if not value or value == MASK or os.path.exists(value):
        return value
    if not _says(_TELLING, own_name) and _URL.match(value):
        links = [_URL.fullmatch(link) for link in re.split(r"::(?=\w+://)", value)]  # fsspec chains them.
        if all(links):
            return "::".join(_of_url(link, bool(own_name), found) for link in links if link)
    if not (_says(_SUSPECT, own_name) or (_FETCHING.match(key) and not _is_plain(value))):
        return value
    if _says(_TELLING, own_name) or not _is_plain(value):
        parts = [word for word in re.split(r"[\s;,&=:@'\"]+", value) if not _is_plain(word)]
        found |= dict.fromkeys(
            [value, *parts, *re.findall(rf"(?i)(?:{_TELLING})[=: ]+([^\s;&]+)", value)], MASK
        )
    return MASK


def public(value: Any, key: str = "") -> Any:
    """The value of the config's `key`, or a whole config, as it may be stored."""
    return _public(value, key, {})


def hide(value: Any, key: str = "") -> None:
    """From now on, `redact` masks what `public` would."""
    found = dict(json.loads(os.environ.get(_HIDDEN, "[]")))
    _public(value, key, found)
    if pairs := [pair for pair in found.items() if len(pair[0]) >= _SHORTEST]:
        os.environ[_HIDDEN] = json.dumps(sorted(pairs, key=lambda pair: -len(pair[0])))
