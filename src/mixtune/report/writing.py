"""Write a page or a spreadsheet in which every value stays text."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2

from mixtune import files
from mixtune.redaction import redact
from mixtune.runs.text import as_text


def filled(template: Path, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Before escaping, which would hide a secret that has a quote or an ampersand in it.
        finalize=lambda value: redact(value) if type(value) is str else value,
    )
    return environment.get_template(template.name).render(values).encode(errors="replace").decode()


def _spreadsheet_cell(value: Any) -> Any:
    if value is None or (isinstance(value, int | float) and not isinstance(value, bool)):
        return value
    text = redact(as_text(value))
    # A spreadsheet would run such text as a formula, quoted or not. The apostrophe marks it as text.
    return f"'{text}" if re.match(r"\s*[=+\-@＝＋－＠]|[\t\r\n]", text) else text


def write_csv(path: Path, lines: Iterable[Sequence[Any]]) -> None:
    with (
        files.atomic(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(_spreadsheet_cell, line) for line in lines)
