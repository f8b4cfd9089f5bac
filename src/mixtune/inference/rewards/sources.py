"""A source's reward: the weighted sum of its terms."""

import json
import types
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mixtune.config.schema import Config
from mixtune.config.scoring import Reward
from mixtune.data.tokenizer import Tokenizer
from mixtune.errors import UserError
from mixtune.inference.rewards.functions import Function
from mixtune.inference.rewards.terms import Case, Compared, Judged, Matches, Term, Working
from mixtune.scoring.groups import Graded, Group
from mixtune.scoring.labels import Kind, as_text
from mixtune.scoring.scorer import Output

# Any short label may be a class. Of the long ones, a sample shows what kind they are.
_SHORT, _MOST_LONG = 200, 1000


@contextmanager
def _as_keys_of(where: str, about: str = "") -> Iterator[None]:
    """The scorers' messages name the keys of an inference."""
    try:
        yield
    except UserError as error:
        message = str(error).replace("inference.scoring", f"{where}.reward").replace("inference.data", where)
        raise UserError(message if where in message else f"{about}{message}") from None


class SourceReward:
    def __init__(self, config: Config, name: str, details: Iterable[Path]) -> None:
        """`details` are its files in the token cache. Raises UserError if a term cannot work."""
        self._name, self._where = name, f"mixture.sources.{name}"
        self._source = source = config.mixture.sources[name]
        self._columns, self.labels = _survey(details)
        self._weights = [reward.weight for reward in source.reward or [Reward()]]
        self._terms: list[Term] = []
        for at, reward in enumerate(source.reward or [Reward()]):
            with _as_keys_of(self._where, f"{self._where}.reward: "):
                if reward._target_:
                    term: Term = Function(
                        reward, f"{self._where}.reward" + f".{at}" * (len(self._weights) > 1)
                    )
                elif reward.judge.rubric:
                    term = Judged(reward, config.model, config.seed)
                elif source.label:
                    counts = ((json.loads(label), count) for label, count in self.labels.items())
                    term = Compared(reward, counts, source.values.get(source.label, {}).values())
                else:
                    term = Matches(str(reward.pattern))
            if any(term.name == other.name for other in self._terms):
                term.name += f"_{at}"
            self._terms.append(term)

    def load(self) -> "SourceReward":
        for term in self._terms:
            term.load()
        return self

    @property
    def asks_for_classes(self) -> bool:
        return all(isinstance(term, Compared) and term.reader.kind is Kind.CLASS for term in self._terms)

    def grade(
        self, groups: Sequence[Group], tokenizer: Tokenizer, state: types.SimpleNamespace
    ) -> Generator[Working, None, list[Graded]]:
        records = [json.loads(group.details) for group in groups]
        cases = [self._case(*pair, tokenizer, state) for pair in zip(groups, records, strict=True)]
        by_term = []
        for term in self._terms:
            with _as_keys_of(self._where):
                by_term.append((yield from term(cases)))
        return [
            self._graded(case, record["record"], [scores[at] for scores in by_term])
            for at, (case, record) in enumerate(zip(cases, records, strict=True))
        ]

    def _case(self, group: Group, record: dict[str, Any], tokenizer: Tokenizer, state: Any) -> Case:
        keeps_special, texts, outputs = self._source.special_tokens == "control", [], []
        for ids, cut_off in zip(group.replies, group.cut_off, strict=True):
            said = ids if cut_off else ids[:-1]
            shown = said if keeps_special else [id for id in said if id not in tokenizer.special_ids]
            texts.append(tokenizer.decode(shown))
            outputs.append(Output(tokenizer.read_reply(said, keeps_special, not cut_off)[1], cut_off))
        fields = self._columns | record["fields"]
        asked = (record["messages"], record["is_text"], record["label"], fields)
        case = Case("", *asked, group.replies, texts, outputs, state)
        case.where = f"record {record['record']} (from 0) of source '{self._name}', {case.prompt[:60]!r}"
        return case

    def _graded(self, case: Case, record: int, by_term: list[list[float | None]]) -> Graded:
        """As in TRL, a term of None adds nothing, and a reply that has no other is left out."""
        rewards: list[float | None] = []
        for values in zip(*by_term, strict=True):
            given = [w * value for w, value in zip(self._weights, values, strict=True) if value is not None]
            rewards.append(sum(given) if given else None)
        if len(by_term) > 1:
            for term, scores in zip(self._terms, by_term, strict=True):
                case.parts[term.name] = [score for score in scores if score is not None]
        label = {} if case.label is None else {"label": as_text(case.label)}
        lines: list[dict[str, Any]] = [
            {"record": record, "prompt": case.prompt, **label, "reply": text} for text in case.texts
        ]
        for name, extras in case.extras.items():
            for line, value in zip(lines, extras, strict=False):
                line.setdefault("extra", {})[name] = as_text(json.loads(json.dumps(value, default=str)))
        return Graded(rewards, case.parts, lines)


def _survey(details: Iterable[Path]) -> tuple[dict[str, None], Counter[str]]:
    """The fields that any record has, and the labels as JSON with how many records have each."""
    columns: dict[str, None] = {}
    labels, long = Counter[str](), 0
    for path in details:
        with path.open("rb") as lines:
            for record in map(json.loads, lines):
                if not record["fields"].keys() <= columns.keys():
                    columns |= dict.fromkeys(record["fields"])
                if record["label"] is not None:
                    long += len(label := json.dumps(record["label"])) > _SHORT
                    if len(label) <= _SHORT or long <= _MOST_LONG:
                        labels[label] += 1
    return columns, labels
