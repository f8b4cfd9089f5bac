"""Read the answer out of an output, and tell whether the label accepts it."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from mixtune.config.scoring import Scoring
from mixtune.errors import UserError
from mixtune.scoring import labels, names, numbers
from mixtune.scoring.labels import Kind, Label

_MAX_CLASSES = 10_000  # With more distinct labels, each is read as a short answer, to bound memory.
# These labels are classes however rarely they occur. Each set holds the alternatives.
_USUAL_CLASSES = [
    {"yes", "no", "maybe"},
    {"true", "false"},
    {"positive", "negative", "neutral"},
    {*"abcdefghij"},
]
_TAIL = 20_000  # Characters at the end of an output in which an answer is looked for.
_ANSWER_FIELD = re.compile(r"(?i)(?:final.?)?(?:answer|label|class|category|sentiment|verdict|result)")
_REASON_FIELD = re.compile(r"(?i)reason|expla|rationale|confiden|steps|thought")
_AFTER_THE_ANSWER = re.compile(
    r"\n\n\W*(?:Q|Question|Problem|Review|Text|Input|User):"
    r"|(?<=[.!\n])\s*(?:Would you like|Let me know|Do you want|Feel free|Is there anything)\b"
)


class Verdict(NamedTuple):
    answer: str | None  # None where there is none to read.
    correct: bool = False
    vote: Hashable = None  # Equal for answers that mean the same.


class Reader:
    """`counts` has each different label with its number of records.

    `stated` are the classes that the key `stated_by` lists. `hinted` are those of a table of replacements."""

    def __init__(
        self,
        scoring: Scoring,
        counts: Iterable[tuple[Any, int]],
        stated: Sequence[str] = (),
        stated_by: str = "inference.scoring.classes",
        hinted: Iterable[str] = (),
    ) -> None:
        self._pattern = re.compile(scoring.pattern) if scoring.pattern else None
        self._last_number = scoring.last_number
        self._kinds: Counter[Kind] = Counter()
        self.classes = names.Classes(stated) if stated else None
        if self.classes and len(self.classes.names) < len(stated):
            raise UserError(
                f"{stated_by}: some of {list(stated)} differ only in case or marks. Tell them apart."
            )
        seen: Counter[str] = Counter()
        for given, count in counts:
            label = self.label(given)
            self._kinds[label.kind] += count
            if self.classes and not self.class_of(label):
                raise UserError(
                    f"the label {label.text!r:.200} is not among {stated_by} ({', '.join(stated)}). Add it "
                    "there, or map the labels with inference.data.values."
                )
            if len(seen) <= _MAX_CLASSES:
                seen[label.text[:200]] += count
        self._is_by_class = bool(stated)
        if not (stated or self._pattern or self._last_number) and _are_classes(seen, self._kinds, [*hinted]):
            self.classes = names.Classes(sorted(name for name in {*seen, *hinted} if name.strip()))
            # Numbers are read as numbers, and their classes only give the confusion matrix.
            self._is_by_class = self._kinds.keys() != {Kind.NUMBER}
        self._candidates = self.classes and names.Classes(stated or _with_alternatives(self.classes.names))

    @property
    def kind(self) -> Kind | None:
        """The commonest kind of label."""
        commonest = max(self._kinds, key=self._kinds.__getitem__, default=None)
        return Kind.CLASS if self._is_by_class else commonest

    @property
    def name(self) -> str:
        """For the user: how the outputs are read."""
        if self._pattern:
            return f"the pattern {self._pattern.pattern}"
        kinds = " and ".join(kind for kind, _ in self._kinds.most_common())
        return Kind.CLASS if self._is_by_class else kinds

    def _extract(self, text: str) -> str | None:
        if not self._pattern:
            return text
        matches = list(self._pattern.finditer(text))
        return matches[-1][min(1, self._pattern.groups)] if matches else None

    def label(self, given: Any) -> Label:
        if self._pattern and isinstance(given, str):
            given = self._extract(given) or given
        label = labels.parse(given)
        if self._last_number and not label.values:
            if not (value := numbers.read(label.text, of_list=True)):
                raise UserError(
                    f"inference.scoring.last_number: the label {label.text!r:.200} has no number."
                )
            return Label(Kind.NUMBER, label.text, (value,))
        return label

    def class_of(self, label: Label) -> str | None:
        forms = [label.text, *label.names, *(value.text for value in label.values)]
        return next(filter(None, map(self.classes.get, forms)), None) if self.classes else None

    def __call__(self, output: str, label: Label, prompt: str = "") -> Verdict:
        """`prompt` is what the user last said."""
        text = (self._extract(output) or "").strip()
        if len(prompt) > 20 and names.normalise(text) != names.normalise(label.text):
            text = text.replace(prompt.strip(), "").strip()  # To repeat the question is no answer.
        if not (self._pattern or label.kind in (Kind.JSON, Kind.TEXT) or _is_same(text, label)):
            text = _answering_part(text)
        if not text:
            return Verdict(None)
        if self._is_by_class and self._candidates:
            name = self._candidates.read(text[-_TAIL:], prompt)
            return Verdict(name, name is not None and name == self.class_of(label), name)
        if _is_same(text, label):
            return Verdict(label.values[0].text if label.values else text, True, True)
        verdicts = [self._number(text, label, prompt)] if label.values else []
        verdicts += [self._short(text, label)] if label.names else []
        unmatched = Verdict(text, False, names.normalise(text))
        verdict = max(verdicts, key=lambda verdict: verdict.correct, default=unmatched)
        return verdict._replace(vote=True) if verdict.correct else verdict

    def _number(self, text: str, label: Label, prompt: str) -> Verdict:
        if self.classes and (top := max(self.classes.names, key=lambda name: (len(name), name))).isdigit():
            text = re.sub(rf"(?<=[0-9]) ?/ ?{top}\b", "", text)  # A rating of 4/5.
        symbolic = any(value.exact is None for value in label.values)
        if (value := numbers.read(text[-_TAIL:], prompt, symbolic, self._last_number)) is None:
            return Verdict(None)
        return Verdict(value.text, any(numbers.equal(value, gold) for gold in label.values), value)

    def _short(self, text: str, label: Label) -> Verdict:
        correct = any(names.normalise(text) == names.normalise(name) for name in label.names)
        # A pattern has said where the answer begins and ends.
        verdict = correct or (not self._pattern and names.gives(text[-_TAIL:], label.names))
        return Verdict(None) if verdict is None else Verdict(text, verdict, names.normalise(text))


def _as_json(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(re.sub(r"^```(?:json)?|```$", "", text))
    return None


def _is_same(text: str, label: Label) -> bool:
    if label.kind in (Kind.JSON, Kind.LIST) and (given := _as_json(text)) is not None:
        return given in (_as_json(label.text), labels.unpacked(label.text))
    return names.normalise(text) == names.normalise(label.text)


def _answering_part(text: str) -> str:
    """Without an offer of more help or a made-up next question. Of a JSON object, its answer's field."""
    if isinstance(fields := _as_json(text), dict):
        named = [name for name in fields if _ANSWER_FIELD.fullmatch(name)]
        if len(names := named[-1:] or [name for name in fields if not _REASON_FIELD.search(name)]) == 1:
            value = fields[names[0]]
            is_flag = isinstance(value, bool) and not named
            return (names[0] if value else f"not {names[0]}") if is_flag else labels.as_text(value)
    return _AFTER_THE_ANSWER.split(text, 1)[0].strip() or text


def _are_classes(seen: Counter[str], kinds: Counter[Kind], hinted: Sequence[str]) -> bool:
    """Classes are labels that records share."""
    if not seen or len(seen) > _MAX_CLASSES or not kinds.keys() <= {Kind.SHORT, Kind.NUMBER}:
        return False
    spelled = set(map(names.normalise, seen))
    if seen.keys() <= set(hinted) or any(spelled <= usual for usual in _USUAL_CLASSES):
        return True
    return 3 * sum(count == 1 for count in seen.values()) <= seen.total()


def _with_alternatives(classes: Sequence[str]) -> list[str]:
    """A set whose labels all happen to be "yes" can still be answered "no"."""
    spelled = set(map(names.normalise, classes))
    usual = next((group for group in _USUAL_CLASSES if spelled <= group), set())
    others = sorted(usual - spelled - {"maybe", *"fghij"})
    return [*classes, *(name.upper() if len(name) == 1 else name for name in others)]
