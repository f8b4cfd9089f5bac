"""The user's reward: a function as TRL calls it, or one of (output, label) as `inference.scoring` does."""

import asyncio
import copy
import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mixtune.config.scoring import Reward
from mixtune.data.readers.streams import blame
from mixtune.errors import UserError
from mixtune.imports import load_target
from mixtune.inference.rewards.terms import Case, Scores, Term, Working

_OF_TRL = {"prompts", "completions", "completion_ids"}
_Parameter = inspect.Parameter
# What a function that expects messages raises, when it is given text.
_EXPECTED_MESSAGES = re.compile("string indices must be integers|'str' object has no attribute 'get'")


def _is_factory(function: Any, arguments: Mapping[str, Any]) -> bool:
    """A class, or a function that its `args` are all for."""
    parameters = inspect.signature(function).parameters
    is_open = any(each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in parameters.values())
    missing = {name for name, each in parameters.items() if each.default is each.empty} - arguments.keys()
    return inspect.isclass(function) or not (missing or is_open or _OF_TRL & parameters.keys())


class Function(Term):
    def __init__(self, reward: Reward, where: str) -> None:
        self._key = f"{where}._target_ ({reward._target_})"
        self.name = str(reward._target_).replace(":", ".").rpartition(".")[2]
        with blame(self._key):
            self._target, self._arguments = (
                load_target(str(reward._target_), f"{where}._target_"),
                reward.args,
            )

    def load(self) -> None:
        function, arguments = self._target, self._arguments
        with blame(self._key):
            if _is_factory(function, arguments):
                function, arguments = function(**arguments), {}
            parameters = inspect.signature(function).parameters
        self._function, self._named = functools.partial(function, **arguments), parameters.keys() - arguments
        self._given = set(arguments)
        self._takes_all = any(each.kind is _Parameter.VAR_KEYWORD for each in parameters.values())
        positional = [x for x in parameters.values() if x.kind not in (x.VAR_KEYWORD, x.KEYWORD_ONLY)]
        self._is_trls = bool(_OF_TRL & parameters.keys()) or not positional
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._wants_messages = self._took_text = False

    def __call__(self, cases: Sequence[Case]) -> Scores:
        if not self._is_async:
            return (yield from super().__call__(cases))
        tasks = [_loop().create_task(self._score(case)) for case in cases]
        while waiting := [at for at, task in enumerate(tasks) if not task.done()]:
            yield Working(f"the reward '{self.name}', on {cases[waiting[0]].where},")
            pending = asyncio.wait([tasks[at] for at in waiting], return_when=asyncio.FIRST_COMPLETED)
            for task in _loop().run_until_complete(pending)[0]:
                task.result()
        return [task.result() for task in tasks]

    def score(self, case: Case) -> list[float | None]:
        # Outside any event loop, as the function may start one. Nothing in it waits, so one step ends it.
        try:
            self._score(case).send(None)
        except StopIteration as end:
            return end.value
        raise AssertionError

    async def _score(self, case: Case) -> list[float | None]:
        who = f"{self._key}, on {case.where},"
        with blame(who):
            given = await (self._as_trl(case) if self._is_trls else self._one_by_one(case))
            values = [None if value is None else float(value) for value in given]
        if len(values) != len(case.texts):
            raise UserError(f"{who} gave {len(values)} reward(s) for {len(case.texts)} replies.")
        for value, text in zip(values, case.texts, strict=True):
            if value is not None and not math.isfinite(value):
                raise UserError(
                    f"{who} gave {value} for the reply {text!r:.200}. Return a finite number, or None to "
                    "leave a reply out."
                )
        return values

    async def _call(self, *arguments: Any, **options: Any) -> Any:
        result = self._function(*arguments, **options)
        return await result if self._is_async else result

    async def _one_by_one(self, case: Case) -> list[Any]:
        record = {"record": copy.deepcopy(case.fields)} if "record" in self._named else {}
        values = [await self._call(output.text, case.label, **record) for output in case.outputs]
        return [_one_score(value) if isinstance(value, Mapping) else value for value in values]

    async def _as_trl(self, case: Case) -> Any:
        """TRL gives text if the record's prompt is text. A template may stand for either, so both are tried.

        Text goes first: a function for messages fails on it, while one for text may count a list's items."""
        if not case.is_text or self._wants_messages:
            return await self._call(**self._keywords(case, as_messages=True))
        try:
            result = await self._call(**self._keywords(case, as_messages=False))
            self._took_text = True
            return result
        except (TypeError, IndexError, AttributeError) as error:
            if self._took_text or not await self._expected_messages(error, case):
                raise
        self._wants_messages = True
        return await self._as_trl(case)

    async def _expected_messages(self, error: Exception, case: Case) -> bool:
        if isinstance(error, IndexError) and not all(case.texts):  # Either kind fails so on an empty text.
            filled = dataclasses.replace(
                case, texts=[text or " " for text in case.texts], parts={}, extras={}
            )
            try:
                await self._call(**self._keywords(filled, as_messages=False))
            except Exception as other:
                error = other
        return bool(_EXPECTED_MESSAGES.search(str(error)))

    def _keywords(self, case: Case, as_messages: bool) -> dict[str, Any]:
        def log_metric(name: str, value: float) -> None:
            if math.isfinite(value):
                case.parts.setdefault(str(name), []).append(float(value))

        def log_extra(column: str, values: Sequence[Any]) -> None:
            case.extras[str(column)] = list(values)

        columns = {name: value for name, value in case.fields.items() if name not in ("prompt", "completion")}
        columns["prompts"] = case.messages if as_messages else case.prompt
        keywords: dict[str, Any] = {
            name: [copy.deepcopy(value) for _ in case.texts] for name, value in columns.items()
        }
        messages = [[{"role": "assistant", "content": text}] for text in case.texts]
        keywords |= {
            "completions": messages if as_messages else list(case.texts),
            "completion_ids": copy.deepcopy(case.ids),
            "trainer_state": case.state,
            "log_metric": log_metric,
            "log_extra": log_extra,
        }
        taken = keywords.keys() - self._given if self._takes_all else self._named
        return {name: value for name, value in keywords.items() if name in taken}


def _one_score(scores: Mapping[str, Any]) -> Any:
    if "score" not in scores and len(scores) != 1:
        raise ValueError(f"it gave the scores {list(scores)}, and a reward is one number. Name it 'score'")
    return scores["score"] if "score" in scores else next(iter(scores.values()))


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, as a function's client may be bound to it."""
    return asyncio.new_event_loop()
