"""Find the number or the formula that an output gives as its answer, and compare it with another.

Plain numbers are compared exactly. math-verify does the rest, and takes a second to import.
"""

import dataclasses
import functools
import logging
import math
import threading
import unicodedata
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import regex

from mixtune.scoring import claims
from mixtune.scoring.claims import Mention, Stance

_DIGITS = r"(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]{1,3}(?: [0-9]{3})+)(?![0-9])|[0-9]{1,400}"
_DECIMAL = rf"(?:(?:{_DIGITS})(?:\.[0-9]{{1,400}})?|\.[0-9]{{1,400}})(?:[eE][-+]?[0-9]{{1,2}}(?![0-9]))?"
_SCALES = {"%": Fraction(1, 100), "percent": Fraction(1, 100), "thousand": Fraction(10**3)}
_SCALES |= {"million": Fraction(10**6), "billion": Fraction(10**9)}
_PLAIN = regex.compile(
    rf"(?P<sign>-|\+|(?i:minus|negative) )?\p{{Sc}}?(?P<sign>-)?"
    rf"(?:(?P<whole>[0-9]{{1,9}}) (?=[0-9]{{1,2}}/[0-9]))?(?P<top>{_DECIMAL})(?:/(?P<bottom>{_DECIMAL}))?"
    rf"(?: ?(?P<scale>{'|'.join(_SCALES)})(?![a-z]))?"
)
_GROUP = r"(?<group>\{(?:[^{}]++|(?&group))*+\})"
BOXED = regex.compile(rf"\\(?:boxed|fbox)\s*{_GROUP}")
_FACTOR = (
    r"\\[dt]?frac\s*(?&group)\s*(?&group)|\\sqrt(?:\[[0-9]\])?\s*(?&group)|\\pi\b|\^(?:(?&group)|-?[0-9]+)"
)
_MATH = r"\$\$?([^$\n]{1,400})\$\$?(?![0-9])|\\\((.{1,400}?)\\\)|\\\[(?s:(.{1,400}?))\\\]"
# The dash in "5-3" is no sign, and the digits in "m^2", "H2O" and "3:30" are no numbers.
_START = r"(?<![\p{Latin}0-9^_]|\^\{|[0-9][.:])(?!(?<=\))[-+])"
_NUMBER = (
    rf"(?(DEFINE){_GROUP})(?P<box>\\(?:boxed|fbox)\s*(?&group))|{{math}}"
    rf"{_START}(?:-?(?:{_DECIMAL}(?: ?\\(?:times|cdot) ?10)?)?(?<![\p{{L}}}}](?=\^))(?:{_FACTOR})++"
    rf"|{_PLAIN.pattern}(?![0-9]|:[0-9]))"
)
_MENTIONS = {
    symbolic: regex.compile(_NUMBER.replace("{math}", f"(?P<math>{_MATH})|" if symbolic else ""))
    for symbolic in (False, True)
}
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
_WORDS = {word: n for n, word in enumerate(f"{_SMALL} sixteen seventeen eighteen nineteen twenty".split())}
_SPELLED = regex.compile(
    rf"(?i)(?<![\w-]|no |[a-z]ty )(?:{'|'.join(_WORDS)})(?![\w-]| (?:of|hundred|thousand))"
)
_UNIT = regex.compile(
    rf"(?:\s*(?:\\(?:text|mathrm)\s*\{{[^{{}}0-9]*\}}|(?<= )(?!{'|'.join(_SCALES)})\p{{L}}{{2,}}\b"
    r"|°|\^\{?\\circ\}?)(?:\^[23])?)+$"
)
_SETTING = regex.compile(
    r"(?i)\b(?:in|after|for|over|per|of the|out of|each|every|within|at|from|on|by)(?: the| all)? \W?$"
)
_LIST_MARK = regex.compile(r"(?im)(?<=^\W*)[0-9]{1,2}(?=[.)] +\S)|(?<=\bstep )[0-9]{1,2}\b")
_SCALE = regex.compile(r"(?i)on a scale (?:of|from) [0-9]+ ?(?:to|-) ?[0-9]+")
_RETRACTION = regex.compile(
    r"(?i)\b(?:that|this)(?:['’]s| is| was) (?:wrong|incorrect|not right)\b|\bI made a mistake|\bcorrection:"
)
_ASKS_FOR_YEAR = regex.compile(r"(?i)^\W*when (?:did|was|were|is|does|will)\b|\b(?:what|which) year\b")
_TIMEOUT_SECONDS = 5  # For math-verify, which a tower of powers would keep busy for ever.


@dataclasses.dataclass(frozen=True)
class Value:
    """`exact` is None for a formula."""

    exact: Fraction | None
    latex: str = ""
    unscaled: Fraction | None = dataclasses.field(default=None, compare=False)  # The 25 of 25%.
    text: str = dataclasses.field(default="", compare=False)


def tidy(text: str) -> str:
    """With one spelling for each sign and each separator of digits."""
    text = regex.sub(r"[²³]", lambda match: f"^{unicodedata.digit(match[0])}", text)
    text = unicodedata.normalize("NFKC", regex.sub(r"(?<=[0-9])(?=[¼-¾⅐-⅞])", " ", text))
    text = regex.sub(r"(?<=[0-9])(?:\{,\}|,\\!|\\[,! ]|')(?=[0-9]{3}(?![0-9]))", ",", text)
    text = regex.sub(r"−|(?<![\w ]|[0-9] )–(?=[0-9])|(?<=\p{L} )–(?=[0-9])", "-", text)
    return text.replace("⁄", "/").replace("\\%", "%").replace("\\$", "$")


def plain(text: str) -> Value | None:
    """The value of a text that is one number and nothing else."""
    bare = tidy(text).strip().strip("*_`\"' ").removesuffix(".")
    if not (match := _PLAIN.fullmatch(bare)):
        return None
    top, bottom = (Fraction(regex.sub("[, ]", "", match[part] or "1")) for part in ("top", "bottom"))
    if not bottom:
        return None
    number = (int(match["whole"] or 0) + top / bottom) * (1 if match["sign"] in (None, "+") else -1)
    return Value(number * _SCALES.get(match["scale"], 1), unscaled=number, text=bare)


def value_of(text: str) -> Value:
    """Of a number or a formula, which may be in a box and have a unit."""
    bare = tidy(text).strip()
    if box := BOXED.fullmatch(bare) or regex.fullmatch(rf"\\(?:text|textbf|mathbf)\s*{_GROUP}", bare):
        return value_of(box["group"][1:-1])
    if math_mode := regex.fullmatch(_MATH, bare):
        return value_of(next(filter(None, math_mode.groups())))
    has_alternatives = bare.count("=") > 1 and regex.search(r"\b(?:or|and)\b|[,;]\W*\p{L}", bare)
    result = None if has_alternatives else plain(_UNIT.sub("", bare[:1000]).rpartition("=")[2])
    return result or Value(None, bare, text=bare)


def equal(answer: Value, expected: Value) -> bool:
    if answer.exact is None or expected.exact is None:
        return answer == expected or _verify(answer, expected)
    # 25% answers a label of 25 as well as one of 0.25.
    pairs = [(answer.exact, expected.exact)]
    if (answer.unscaled == answer.exact) != (expected.unscaled == expected.exact):
        pairs.append((answer.unscaled or Fraction(0), expected.unscaled or Fraction(0)))
    if any(ours == theirs for ours, theirs in pairs):
        return True
    if "/" in answer.text + expected.text:  # A third is 0.333333.
        return "." in answer.text + expected.text and _verify(answer, expected)
    # A label that a program computed may be 0.30000000000000004.
    is_float = expected.exact.denominator > 10**12 and abs(answer.exact) < 10**15
    return is_float and math.isclose(answer.exact, expected.exact, rel_tol=1e-12)


def _verify(answer: Value, expected: Value) -> bool:
    import math_verify

    return math_verify.verify(_parsed(expected), _parsed(answer), timeout_seconds=_timeout())


def _timeout() -> int | None:
    """math-verify's timeout uses a signal, which only the main thread receives."""
    return _TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None


@functools.lru_cache(maxsize=1024)
def _parsed(value: Value) -> Any:
    import math_verify

    logging.getLogger("math_verify").setLevel(logging.CRITICAL)
    latex = value.latex
    if value.exact is not None:
        latex = rf"\frac{{{value.exact.numerator}}}{{{value.exact.denominator}}}"
        if "." in value.text and "/" not in value.text and abs(value.exact) < 10**15:
            latex = f"{float(value.exact):.12f}"  # Only a decimal is compared to six places.
    # Its reader of plain expressions evaluates them as Python, so only the one of LaTeX is used.
    settings = [math_verify.LatexExtractionConfig()]
    return math_verify.parse(rf"$\boxed{{{latex}}}$", settings, parsing_timeout=_timeout())


def _mentions(text: str, symbolic: bool) -> list[Mention]:
    pairs = [(match, match[0]) for match in _MENTIONS[symbolic].finditer(text)]
    pairs = pairs or [(match, str(_WORDS[match[0].lower()])) for match in _SPELLED.finditer(text)]
    return [Mention(match.start(), match.end(), value_of(number)) for match, number in pairs]


def read(output: str, prompt: str = "", symbolic: bool = False, of_list: bool = False) -> Value | None:
    """The answer that `output` gives. It may be a `symbolic` formula, or the last `of_list` of numbers."""
    text = _SCALE.sub("", _RETRACTION.split(tidy(output))[-1])
    if len(_LIST_MARK.findall(text)) > 1:
        text = _LIST_MARK.sub("", text)
    if symbolic and (bare := _bare_formula(text)):
        return value_of(bare)
    mentions = _mentions(text, symbolic)
    if _ASKS_FOR_YEAR.search(prompt):
        years = [m for m in mentions if regex.fullmatch("[12][0-9]{3}", text[m.start : m.end])]
        mentions = years or mentions
    mentions = claims.weigh(text, mentions)
    chosen = _final(text, [m for m in mentions if m.stance is not Stance.DENIED], prompt)
    if chosen and of_list and chosen.stance is Stance.LISTED:
        last = mentions[-1]
        chosen = dataclasses.replace(last, stance=Stance.ASSERTED) if last.stance is Stance.LISTED else None
    if chosen is None or not claims.stands(chosen, mentions):
        return None
    assert isinstance(chosen.value, Value)
    return chosen.value


def _bare_formula(text: str) -> str | None:
    """An output with no words, or none after "the answer is"."""
    rest = regex.split(rf"(?i){claims.ANNOUNCEMENT}:?", text)[-1].strip().removesuffix(".")
    word = r"(?<![\\\p{L}])(?!sqrt|sin|cos|tan|log|exp|pi)\p{L}{3,}|\b(?:or|is|no)\b|[?$\n]"
    return rest if 0 < len(rest) < 400 and not regex.search(word, rest) else None


def _final(text: str, mentions: Sequence[Mention], prompt: str) -> Mention | None:
    if boxed := [m for m in mentions if BOXED.match(text, m.start)]:
        return boxed[-1]
    if announced := [m for m in mentions if m.is_announced]:
        if not _starts_derivation(announced[-1], text):
            return _result_of(announced[-1], mentions)
        mentions = mentions[mentions.index(announced[-1]) :]
    if not mentions:
        return None
    is_numbered_list = regex.match(r"\W*1[.)]\s", text) and len(mentions) > 1
    if mentions[0].stands_first and not is_numbered_list:
        return mentions[0]
    in_text = [m for m in mentions if not regex.search(r"\([^()]*$", m.before)] or mentions
    last = [m for m in in_text if m.sentence == in_text[-1].sentence]
    given = {m.value for m in _mentions(tidy(prompt[-4000:]), False)}
    # The last sentence may also repeat the question's numbers, or give a reason.
    preferences: list[Callable[[Mention], Any]] = [
        lambda m: m.stance is Stance.HEDGED,
        lambda m: regex.search(r"\*\*\W?$", m.before),
        lambda m: not regex.search(r"\b(?:because|since)\b[^,]*$", m.before),
        lambda m: regex.search(r"=\W*$", m.before) and "=" not in m.after,
        lambda m: m.value not in given,
        lambda m: not _SETTING.search(m.before),
    ]
    for preferred in preferences:
        last = list(filter(preferred, last)) or last
    return last[-1]


def _starts_derivation(first: Mention, text: str) -> bool:
    """Whether "Answer:" is followed by a sentence or a derivation, and not by the answer itself."""
    lead = regex.split(rf"(?i){claims.ANNOUNCEMENT}|####", first.before)[-1]
    if regex.search(r"(?i)\b(?!about|approximately|exactly|therefore|indeed|thus|simply)\p{L}{2,}", lead):
        return True
    goes_on = "=" in first.after or len(regex.findall(r"\p{L}{2,}", first.after)) > 2
    is_heading = regex.search(r"(?i)^\W*answer\W*:", text) and not first.sentence
    return bool(is_heading and goes_on and "=" in text[first.end + len(first.after) :])


def _result_of(first: Mention, mentions: Sequence[Mention]) -> Mention:
    """The result of a calculation: the 12 in "the answer is 3 x 4 = 12"."""
    equation = regex.match(r"(?:\\(?:times|cdot|div)|[^\p{L},;(]|[x(])*=[\s$*]*", first.after)
    if not equation or "\n" in equation[0]:
        return first
    return next((mention for mention in mentions if mention.end > first.end + equation.end()), first)
