"""The built-in terms of a reward. Each is between 0 and 1."""

import dataclasses
import re
import tempfile
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mixtune.config import keys
from mixtune.config.inference import Inference
from mixtune.config.scoring import Reward, Scoring
from mixtune.config.training import Model
from mixtune.data.examples.shapes import last_said
from mixtune.errors import UserError
from mixtune.inference.judging import Judge
from mixtune.inference.targets.local import target as local
from mixtune.inference.work import Work
from mixtune.scoring.labels import Kind
from mixtune.scoring.reader import Reader
from mixtune.scoring.scorer import Output, Record, Scorer


@dataclasses.dataclass
class Case:
    """A group, as a reward sees it."""

    where: str  # For messages: the source and the record.
    messages: list[dict[str, Any]]
    is_text: bool
    label: Any
    fields: dict[str, Any]
    ids: list[list[int]]
    texts: list[str]  # Each reply, with any reasoning.
    outputs: list[Output]  # Its answer, as inference would read it.
    state: Any  # TRL's `trainer_state`.
    parts: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    extras: dict[str, list[Any]] = dataclasses.field(default_factory=dict)

    @property
    def prompt(self) -> str:
        return last_said(self.messages)


class Working(NamedTuple):
    """What a term is about to do, which names the cause if that never ends."""

    what: str
    has_limit: bool = True


Rewards = list[list[float | None]]  # By case and reply.
Scores = Generator[Working, None, Rewards]


class Term:
    name: str

    def load(self) -> None:
        """Only in the process that scores. The checks before a run load nothing large."""

    def __call__(self, cases: Sequence[Case]) -> Scores:
        rewards = []
        for case in cases:
            yield Working(f"the reward '{self.name}', on {case.where},")
            rewards.append(self.score(case))
        return rewards

    def score(self, case: Case) -> list[float | None]:
        raise NotImplementedError


class Matches(Term):
    """For a source without labels: whether the reply has the pattern."""

    name = "pattern"

    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern)

    def score(self, case: Case) -> list[float | None]:
        return [float(bool(self._pattern.search(text))) for text in case.texts]


class Compared(Term):
    """Whether the answer is right. Of free text, how much of it overlaps with the label."""

    def __init__(self, reward: Reward, labels: Iterable[tuple[Any, int]], hinted: Iterable[str]) -> None:
        self.reader = Reader(reward, labels, reward.classes or (), hinted=hinted)
        self._scorer, self._overlaps = Scorer(reward, self.reader), reward.text
        is_free_text = self.reader.kind is Kind.TEXT and not reward.pattern
        self.name = "+".join(reward.text) or ("word_f1" if is_free_text else "correct")

    def score(self, case: Case) -> list[float | None]:
        records = [Record(case.where, case.label, case.prompt)] * len(case.outputs)
        rewards: list[float | None] = []
        for output, (label, verdict, scores) in zip(
            case.outputs, self._scorer(case.outputs, records), strict=True
        ):
            assert label and verdict
            for metric in self._scorer.metrics:
                scores |= metric.of_one(output, label)
            scores |= {"correct": float(verdict.correct), "rouge": scores.get("rougeL", 0.0)}
            names = self._overlaps or [self.name]
            rewards.append(0.0 if output.cut_off else sum(scores[name] for name in names) / len(names))
        return rewards


class Judged(Term):
    name = "judge"

    def __init__(self, reward: Reward, model: Model, seed: int) -> None:
        scored = Inference.of("local", name="reward")
        scored.scoring = Scoring(judge=reward.judge)
        keys.check(scored, "inference")
        if not ((asked := scored.for_judge()).is_local or asked.server_url) or asked.asks_for_vllm:
            raise UserError(
                "inference.scoring.judge: a reward's judge is a `url`, or a native local `model`."
            )
        self._judge = Judge(scored, model, seed, self._answer)
        self._scale, self._model = reward.judge.scale, None

    def _answer(self, work: Work[Any]) -> None:
        """A local judge is loaded once, and stays."""
        work.is_quiet = True
        if not work.inference.is_local:
            return work.inference.implementation("target").run(work)
        if self._model is None:
            import torch

            self._model = local.load(work, "cuda" if torch.cuda.is_available() else "cpu", work.engine)
        local.answer(work, self._model)

    def __call__(self, cases: Sequence[Case]) -> Scores:
        yield Working("the judge", has_limit=False)  # A server has timeouts and retries of its own.
        asked = [
            (
                {"output": x.text, "label": case.label} | ({"unfinished": True} if x.cut_off else {}),
                case.messages,
            )
            for case in cases
            for x in case.outputs
        ]
        with tempfile.TemporaryDirectory() as scratch:
            rulings = self._judge.rule_on(lambda: iter(asked), Path(scratch))
        (low, high), scores = self._scale, (rulings[at].score for at in range(len(asked)))
        scaled = (None if score is None else (score - low) / (high - low) for score in scores)
        return [[next(scaled) for _ in case.outputs] for case in cases]
