"""What a label is, and which answers it accepts. That follows from the label alone."""

import ast
import contextlib
import dataclasses
import enum
import json
import re
from typing import Any

from mixtune.scoring import claims, numbers

_MAX_WORDS = 8  # Of a short answer. In a script without spaces, two characters count as a word.
_FORMULA = re.compile(r"\\[a-zA-Z]{2,}|\^[\w{(-]|^\$.+\$$|^[(\[][-\d.,\s]+[)\]]$")
_PROSE = re.compile(r"(?<![\\{\w])[^\W\d]{4,}|^\w:\\")


class Kind(enum.StrEnum):
    CLASS = "classes"
    NUMBER = "numbers"
    SHORT = "short answers"
    LIST = "lists of accepted answers"
    SOLUTION = "worked solutions"
    JSON = "JSON"
    TEXT = "free text"


@dataclasses.dataclass(frozen=True)
class Label:
    kind: Kind
    text: str  # All of it, as it was given.
    values: tuple[numbers.Value, ...] = ()  # The numbers and formulas that it accepts,
    names: tuple[str, ...] = ()  # and the short answers.


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def parse(label: Any) -> Label:
    text = as_text(label)
    label = unpacked(label)
    # As TriviaQA and SQuAD keep theirs.
    if isinstance(label, dict) and (label.get("aliases") or "answer_start" in label):
        label = label.get("aliases") or label.get("text") or ["unanswerable", "no answer"]
    elif isinstance(label, list) and all(isinstance(item, dict) and "answer_start" in item for item in label):
        label = [item.get("text") for item in label] or label
    if isinstance(label, list) and label and not any(isinstance(item, list | dict) for item in label):
        parts = [_single(as_text(item)) for item in label if as_text(item).strip()]
        values = tuple(value for part in parts for value in part.values)
        names = tuple(part.text for part in parts if not part.values)
        return Label(Kind.LIST, text, values, names)
    if isinstance(label, list | dict):
        return Label(Kind.JSON, text)
    if (final := _final_answer(text)) and (answer := _single(final)).kind is not Kind.TEXT:
        return dataclasses.replace(answer, kind=Kind.SOLUTION, text=text)
    return _single(text)


def unpacked(label: Any) -> Any:
    """A table's cell holds a list or an object as JSON, or as pandas prints it. [0, 1] is an interval."""
    if isinstance(label, str) and re.match(r"\s*[\[{]\s*[\"'{]", label):
        for load in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError):
                # Python joins the strings of ['a' 'b'], which is how NumPy prints two.
                spaced = label if load is json.loads else re.sub(r"(?<=['\"])\s+(?=['\"])", ", ", label)
                return json.loads(json.dumps(load(spaced)))
    return label


def _single(text: str) -> Label:
    bare = text.strip()
    if len(bare) < 400:
        value = numbers.value_of(bare)
        is_formula = _FORMULA.search(bare) and not _PROSE.search(bare)
        if numbers.plain(bare) or (is_formula and (value.exact is not None or _FORMULA.search(value.latex))):
            return Label(Kind.NUMBER, text, values=(value,))
    words = len(bare.split()) + len(re.findall("[\u0e00-\u0eff\u3040-\u9fff]", bare)) / 2
    if words <= _MAX_WORDS and "\n" not in bare:
        return Label(Kind.SHORT, text, names=(bare,))
    return Label(Kind.TEXT, text)


def _final_answer(text: str) -> str | None:
    """Of a worked solution, as GSM8K, MATH and their relatives mark it."""
    if marked := re.search(r"(?<!#)####[^\S\n]*([^#\n]{1,60})\s*$", text):
        return marked[1]
    if boxes := [match["group"][1:-1] for match in numbers.BOXED.finditer(text)]:
        inner = numbers.value_of(boxes[-1])
        is_words = re.fullmatch(r"[^\W\d]+(?: [^\W\d]+)*|\(?[A-J]\)?", inner.text)
        return inner.text if is_words else f"${inner.text}$"
    if told := re.search(rf"(?i)(?:^|\s|\*){claims.ANNOUNCEMENT}[:*\s]*([^\n]{{1,60}}?)[.*]*\s*$", text):
        return told[1]
    has_sums = re.search(r"[0-9)]\s*[-+*/x×÷]\s*\$?[0-9(][^=\n]{0,60}=\s*\$?-?[0-9]", text)
    last_sentence = re.split(r"[.!]\s+|\n", text.strip())[-1]
    if has_sums and re.search("[0-9]", last_sentence) and (value := numbers.read(text)):
        return value.text
    return None
