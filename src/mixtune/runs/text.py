"""The values of a run folder as text."""

import hashlib
import json
from typing import Any

from mixtune.redaction import redact


def digest(text: str, length: int = 8) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:length]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def redact_values(value: Any) -> Any:
    """`redact` for JSON. Masking the serialised text instead could break its quotes."""
    if isinstance(value, dict):
        return {redact_values(name): redact_values(item) for name, item in value.items()}
    if isinstance(value, list):
        return [redact_values(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def seen_line(seen: int, records: int | None) -> str:
    if seen == records:
        return f"training saw all {records:,} records, so the scores say nothing about new ones"
    return (
        f"training saw {f'{seen:,}' if seen else 'none'} of the {f'{records:,} ' if records else ''}records"
    )
