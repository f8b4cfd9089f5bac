"""All that mixtune prints. Results go to stdout; notices and progress go to stderr."""

import codecs
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TextIO

from mixtune.redaction import redact

WATCHED = "MIXTUNE_WATCHED"  # Set when output is shown live but is not a terminal, as in a notebook.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _plain(text: str) -> str:
    # Escape sequences in users' data must not drive the terminal.
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], redact(text))


def encodable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _write(text: str, stream: TextIO) -> None:
    from tqdm import tqdm

    tqdm.write(encodable(_plain(text), stream), file=stream)
    stream.flush()


def say(text: str = "") -> None:
    _write(text, sys.stdout)


def stream(text: str, is_result: bool = True) -> None:
    """Go on with the line that is being written."""
    to = sys.stdout if is_result else sys.stderr
    to.write(encodable(_plain(text), to))
    to.flush()


def relay() -> Callable[[bytes], None]:
    """A function that prints the log of a mixtune elsewhere, piece by piece. Its bars may redraw."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return lambda piece: print(encodable(decoder.decode(piece), sys.stdout), end="", flush=True)


def notice(text: str) -> None:
    """Tell the user of something that mixtune chose, skipped or worked around."""
    _write(f"notice: {text}", sys.stderr)


def error(text: str) -> None:
    _write(f"error: {text}", sys.stderr)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table with the first column left-aligned and the rest right-aligned. No cell is cut."""
    from rich.cells import cell_len

    lines = [[_plain(str(cell)).replace("\n", "\\n") for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [line[0] + gaps[0], *(gap + cell for gap, cell in zip(gaps[1:], line[1:], strict=True))]
        say("  ".join(cells).rstrip())


def progress(description: str, total: int | None, unit: str, **options: Any) -> Any:
    """A tqdm bar. When stderr is a log file it is redrawn rarely."""
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() or WATCHED in os.environ else 15
    return tqdm(
        desc=_plain(description), total=total, unit=unit, mininterval=interval, dynamic_ncols=True, **options
    )
