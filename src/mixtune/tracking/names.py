"""Flat names for a config's keys, and names that MLflow accepts."""

import re
from typing import Any

from mixtune.runs.text import digest

_LONGEST_PART = 100
_LONGEST_NAME = 250


def flatten(values: dict[Any, Any]) -> dict[str, Any]:
    """Nested mappings as one, under dotted parameter names. Lists stay whole."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        part = _replaced(str(name), r"[^\w -]")
        if isinstance(value, dict):
            flat |= {f"{part}.{inner}": item for inner, item in flatten(value).items()}
        else:
            flat[part] = value
    return flat


def _replaced(text: str, refused: str) -> str:
    # The digest keeps `c++` and `c##` apart, and is the same in every run.
    cleaned = re.sub(refused, "_", text)[:_LONGEST_PART]
    return text if cleaned == text and text.strip(".") else f"{cleaned}-{digest(text)}"


def mlflow_name(name: str) -> str:
    """A metric's or a tag's name."""
    return shorten("/".join(_replaced(part, r"[^\w. -]|^\.(?=\.)") for part in name.split("/")))


def shorten(text: str, limit: int = _LONGEST_NAME) -> str:
    return text if len(text) <= limit else f"{text[: limit - 12]}...-{digest(text)}"
