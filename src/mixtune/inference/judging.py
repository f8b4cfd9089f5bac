"""Have a model grade each output. That is an inference of its own, on any target, with a ledger."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from mixtune import console, files
from mixtune.config.inference import Inference
from mixtune.config.training import Model
from mixtune.data.readers.streams import blame
from mixtune.errors import JobFailed, UserError
from mixtune.inference import compatibility, continuing, length
from mixtune.inference.ledger import PENDING, Entry, Ledger
from mixtune.inference.work import Work
from mixtune.models import locate
from mixtune.scoring.scorers.judge import metric as judge
from mixtune.scoring.scorers.judge.metric import Ruling

JUDGE_API_KEY = "MIXTUNE_JUDGE_API_KEY"
_KEY = "inference.scoring.judge"
_SERVER_MAX_TOKENS = 2048  # Tokens of a verdict. We cannot tell whether the model there reasons first.


class Judge:
    def __init__(
        self, scored: Inference, model: Model, seed: int, answer: Callable[[Work], None] | None = None
    ) -> None:
        """With `answer` in the target's place, it prints nothing."""
        self._answer = answer
        self._scored, self._scale, self._seed = scored, scored.scoring.judge.scale, seed
        self._inference = inference = scored.for_judge()
        self._rubric = scored.scoring.judge.rubric or ""
        if os.path.isfile(self._rubric):
            with blame(f"{_KEY}.rubric: reading {self._rubric}"):
                self._rubric = Path(self._rubric).read_text(encoding="utf-8-sig")
        elif len(self._rubric.split()) == 1 and Path(self._rubric).suffix in (".txt", ".md"):
            raise UserError(f"{_KEY}.rubric: there is no file {self._rubric}.")
        self._model = Model(inference.model or model.name, trust_remote_code=model.trust_remote_code)
        self._info = None
        if inference.needs_tokenizer:
            self._info = locate.find(self._model.name, None, f"{_KEY}.model")
            compatibility.check_model(inference, self._info, f"{_KEY}.model")
            if self._info.classes:
                raise UserError(f"{_KEY}.model: {self._info.name} is a classifier, and can give no reason.")
        inference.implementation("target").check(inference, self._model, False)

    def rule(self, ledger: Ledger) -> dict[int, Ruling]:
        """By position in `ledger`. An output that is missing, empty or cut off gets the worst score."""
        return self.rule_on(lambda: zip(ledger.lines(), ledger.prompts(), strict=True), ledger.path.parent)

    def rule_on(self, lines: Callable[[], Iterator[tuple[Any, Any]]], folder: Path) -> dict[int, Ruling]:
        """`lines` gives predictions with their prompts. The judge's ledgers go into `folder`."""
        rulings: dict[int, Ruling] = {}

        def questions() -> Iterator[Entry]:
            for at, (line, prompt) in enumerate(lines()):
                if "unfinished" in line or not (prompt and (line["output"] or "").strip()):
                    reason = "It was cut off." if "unfinished" in line else "There is no output."
                    rulings.setdefault(at, Ruling(self._scale[0], reason))
                else:
                    label, output = line.get("label"), line["output"]
                    asked = judge.question(self._rubric, self._scale, prompt, label, output)
                    yield Entry(at, "", asked, None)

        def reminders() -> Iterator[Entry]:
            for entry in questions():
                if entry.id in silent:
                    assert isinstance(entry.prompt, list)
                    yield entry._replace(prompt=judge.reminder(entry.prompt, silent[entry.id], self._scale))

        silent: dict[Any, str] = {}
        for line in self._ask(self._inference, questions, folder):
            rulings[line["id"]] = ruling = self._ruling(line)
            if ruling.score is None and "error" not in line:
                silent[line["id"]] = ruling.reason
        if silent:
            if not self._answer:
                console.notice(
                    f"the judge gave {len(silent)} reason(s) with no score, and is asked for those."
                )
            for line in self._ask(self._for_the_score(), reminders, folder):
                rulings[line["id"]] = Ruling(self._ruling(line).score, silent[line["id"]])
        return rulings

    def _ruling(self, line: dict[str, Any]) -> Ruling:
        if "error" in line or "unfinished" in line:
            return Ruling(None, line.get("error") or line["output"].strip())
        return judge.read(line["output"], self._scale)

    def _for_the_score(self) -> Inference:
        """Where the target gives likelihoods, the judge cannot fail to name a score."""
        inference = self._inference
        if not inference.gives_likelihoods:
            return inference
        scores = [str(score) for score in range(self._scale[0], self._scale[1] + 1)]
        return dataclasses.replace(inference, choices=scores, max_new_tokens=1, json_schema=None)

    def _ask(
        self, inference: Inference, entries: Callable[[], Iterator[Entry]], folder: Path
    ) -> Iterator[dict[str, Any]]:
        """Each set of questions has its own ledger: a new rubric starts afresh, and an old one is cached."""
        digest, count = xxhash.xxh3_64(), 0
        for count, entry in enumerate(entries(), 1):  # noqa: B007
            digest.update(json.dumps(entry).encode())
        if not count:
            return
        digest.update(continuing.identity(inference, self._seed, self._info).encode())
        if not (path := folder / f"{inference.name}-{digest.hexdigest()}.sqlite").exists():
            with files.atomic(path) as partial, Ledger(partial, shown=path) as ledger:
                ledger.fill(entries())
        with Ledger(path) as ledger:
            if self._scored.retry_errors and not ledger.get(PENDING):
                ledger.forget_errors()
            if self._answer:
                self._answer(self._work(inference, ledger))
            elif ledger.counts().pending or ledger.get(PENDING):
                console.say(
                    f"\n{inference.name}: asking {self._info.name if self._info else inference.server_url}"
                )
                inference.implementation("target").run(self._work(inference, ledger))
            if pending := ledger.counts().pending:
                reason = next(line["error"] for line in ledger.lines() if "owed" in line)
                kept = " The others are saved. Running the command again asks only for these."
                raise JobFailed(
                    f"the judge gave no answer for {pending} of {count} outputs ({reason})."
                    + ("" if self._answer else kept)
                )
            yield from ledger.lines()

    def _work(self, inference: Inference, ledger: Ledger) -> Work:
        work = Work(inference, self._model, self._seed, self._info, ledger)
        # The key of the server that is scored must not go to another.
        if JUDGE_API_KEY in os.environ or self._scored.server_url not in (None, inference.server_url):
            work.api_key = JUDGE_API_KEY
        if inference.max_new_tokens is None:
            tokens = length.choose(work).value if self._info else _SERVER_MAX_TOKENS
            work.inference = dataclasses.replace(inference, max_new_tokens=tokens)
        return work
