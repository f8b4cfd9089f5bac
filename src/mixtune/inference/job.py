"""The job around every target: choose the model, have the pending records answered, and record the scores."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mixtune import console, files
from mixtune.config.chosen import Choice
from mixtune.config.inference import Inference
from mixtune.config.objective import ObjectiveConfig
from mixtune.config.training import Model, is_gguf
from mixtune.errors import JobFailed, UserError
from mixtune.inference import compatibility, continuing, display, entries, json_schema, length, predictions
from mixtune.inference.judging import Judge
from mixtune.inference.ledger import PENDING, Ledger
from mixtune.inference.work import Work
from mixtune.models import locate
from mixtune.models.locate import ModelInfo
from mixtune.redaction import public
from mixtune.runs import lineage
from mixtune.runs.folder import RunFolder
from mixtune.runs.seen import Training
from mixtune.scoring.labels import Kind

if TYPE_CHECKING:
    from mixtune.data.tokenizer import Tokenizer


def ledger_file(folder: RunFolder, name: str) -> Path:
    return folder.path / "inference" / f"{name}.sqlite"


def _length(work: Work, longest_reply: int) -> Choice:
    are_classes = entries.scorer(work.ledger, work.inference).reader.kind is Kind.CLASS
    return length.choose(work, are_classes, longest_reply)


@dataclasses.dataclass
class Job:
    """The inference `inference.name` in `folder`. `trains` says that the same command also trains there."""

    inference: Inference
    model: Model
    seed: int
    folder: RunFolder
    trains: bool = False
    objective: ObjectiveConfig = dataclasses.field(default_factory=ObjectiveConfig.of)  # Of that training.
    checkpoint: str | None = None  # What `inference.model` was made of for this command.
    part: entries.Part = entries.Part.ALL  # The records that are scored.
    training: Training | None = None  # That of the model or, for a baseline, the one that follows.

    def __post_init__(self) -> None:
        self._ledger_file = ledger_file(self.folder, self.inference.name)
        self._predictions_file = self.folder.path / f"{self.inference.name}.jsonl"
        self.inference = continuing.as_begun(self.inference, self._ledger_file)

    def check(self) -> None:
        """Run every check that is possible before training."""
        inference, output = self.inference, self._predictions_file
        if not inference.is_on:
            raise UserError(
                "task=infer has nothing to do with inference=none. Choose local, server or sagemaker."
            )
        if inference.data.location is None:
            raise UserError("task=infer needs records to score. Set inference.data.path, .hub or ._target_.")
        if self.will_train:
            compatibility.check_objective(inference, self.objective)
        json_schema.read(inference.json_schema)
        inference.implementation("target").check(inference, self.model, self.trains)
        if inference.scoring.judge.rubric:
            Judge(inference, self.model, self.seed)
        if output.exists() and not (
            self._ledger_file.exists() or inference.name in self.folder.summary()["inference"]
        ):
            raise UserError(f"{output} exists and is not this run's. Set another inference.name.")
        self.check_unchanged()

    def check_unchanged(self) -> None:
        """Read the records, find the model, and refuse them if the folder has outputs of others."""
        will_train = self.will_train
        data = entries.read_through(self.inference, self.trains)
        model, info = (self.model, None) if will_train else self.choose_model(None)
        if info and info.classes:
            self.check_labels(info.classes, Path(info.name, "heads").is_dir())
        if continuing.has_work_to_protect(self._ledger_file):
            now = continuing.describe(self.inference, model, self.seed, data, info)
            continuing.refuse_changes(self._ledger_file, now, will_train)

    @property
    def will_train(self) -> bool:
        """Whether the model to score is yet to be trained."""
        return self.trains and not self.inference.model and not self.folder.model.exists()

    def check_labels(self, classes: Sequence[str], several_heads: bool) -> None:
        """Refuse records whose labels a classifier could never give."""
        scoring = self.inference.scoring
        if not (scoring.classes or scoring.pattern or scoring.last_number):
            with Ledger("") as scratch:
                entries.fill(scratch, self.inference, self.trains)
                compatibility.check_labels(scratch.labels(2 * len(classes) + 1), classes, several_heads)

    def planned_length(self, info: ModelInfo, tokenizer: "Tokenizer", longest_reply: int) -> Choice:
        """`inference.max_new_tokens` for what is yet to be trained from the model of `info`."""
        with Ledger("") as scratch:
            entries.fill(scratch, self.inference, self.trains)
            work = Work(self.inference, self.model, self.seed, info, scratch)
            work.tokenizer = tokenizer
            return _length(work, longest_reply)

    @contextlib.contextmanager
    def _work(self, model: Model, info: ModelInfo | None) -> Iterator[Work]:
        """The work on the open ledger, with the length of outputs and a classifier's classes filled in."""
        with self.open_ledger(model, info) as ledger:
            work = Work(self.inference, model, self.seed, None if info and info.is_gguf else info, ledger)
            if work.inference.max_new_tokens is None:
                self._settle_length(work)
            if info and info.classes and not work.inference.scoring.classes:
                self.check_labels(info.classes, Path(info.name, "heads").is_dir())
                scoring = dataclasses.replace(work.inference.scoring, classes=info.classes)
                work.inference = dataclasses.replace(work.inference, scoring=scoring)
            yield work

    def _settle_length(self, work: Work) -> None:
        """Choose `inference.max_new_tokens`, and have the ledger remember it."""
        info, tokens = work.local_model, 1
        if not (self.inference.choices or (info and info.classes)):  # Which generate nothing.
            name = info.name if info else self.inference.model
            run = (name and lineage.run_of(name)) or self.folder
            tokens, reason = _length(work, run.longest_reply())
            console.say(f"{self.inference.name}: chose inference.max_new_tokens={tokens} ({reason}).")
        self.inference = work.inference = dataclasses.replace(self.inference, max_new_tokens=tokens)
        settings = public(dataclasses.asdict(self.inference), "inference")
        work.ledger.set("job", work.ledger.job() | {"inference": settings})

    def run(self, model_name: str | None = None) -> dict[str, float]:
        """Do what is still pending, then record and return the metrics. `model_name` overrules the config."""
        model, info = self.choose_model(model_name)
        name = self.checkpoint or (info and info.name)
        with self._work(model, info) as work:
            inference, ledger = work.inference, work.ledger
            if inference.retry_errors and not (ledger.get(PENDING) or inference.is_dry_run):
                ledger.forget_errors()
            counts = ledger.counts()
            if counts.outputs:
                unit = "records" if inference.samples == 1 else "samples"
                console.notice(
                    f"{inference.name}: {counts.pending} of {counts.records} {unit} are still pending."
                )
            if counts.pending and info:
                role = "tokenizing as" if inference.server_url else "scoring"
                console.say(f"\n{inference.name}: {role} {name}")
            if counts.pending or ledger.get(PENDING):
                inference.implementation("target").run(work)
            if inference.is_dry_run:
                return {}
            # Written before the judge is asked too, so that the outputs are there whatever becomes of that.
            seen = self._seen(ledger)
            outcome = predictions.write(ledger, inference, self._predictions_file, self.part, seen)
            failure = predictions.failure(outcome, inference, self._predictions_file)
            if inference.scoring.judge.rubric and not failure:
                rulings = Judge(inference, self.model, self.seed).rule(ledger)
                outcome = predictions.write(
                    ledger, inference, self._predictions_file, self.part, seen, rulings
                )
                failure = predictions.failure(outcome, inference, self._predictions_file)
            url = inference.server_url
            scored = f"{ledger.get('served_model')} at {url}" if url else None
        metrics = self._record(outcome, scored or name or None, is_done=not failure)
        if failure:
            raise failure
        display.show(inference, outcome, self._predictions_file)
        return metrics

    def _seen(self, ledger: Ledger) -> set[int] | None:
        if not (self.training and self.inference.is_scored):
            return None
        return self.training.seen(itertools.islice(ledger.prompts(), 0, None, self.inference.samples))

    def seen(self) -> set[int] | None:
        """The records that training has."""
        with Ledger("") as scratch:
            entries.fill(scratch, self.inference, self.trains)
            return self._seen(scratch)

    def scores(
        self, info: ModelInfo, answer: Callable[[Work], None], seen: set[int] | None
    ) -> dict[str, float]:
        """The metrics alone, with `answer` in the target's place. It prints and records nothing."""
        with self._work(self.model, info) as work:
            inference, ledger = work.inference, work.ledger
            positions = range(ledger.counts().records)
            skipped = [at for at in positions if not self.part.holds(at // inference.samples)]
            ledger.save({at: {"output": ""} for at in skipped})
            answer(work)
            outcome = predictions.write(ledger, inference, self._predictions_file, self.part, seen)
        if predictions.failure(outcome, inference, self._predictions_file):
            raise JobFailed(
                f"{outcome.errors + outcome.pending} of {outcome.records} records ended in an error, such as "
                f"{'; '.join(outcome.problems('errors') or outcome.problems('owed'))} Mend them, or raise "
                "inference.max_errors."
            )
        return outcome.metrics(inference.name)

    def open_ledger(self, model: Model, info: ModelInfo | None) -> Ledger:
        """The ledger that this command continues, or a new one."""
        path = self._ledger_file

        def fill(ledger: Ledger) -> dict[str, object]:
            data = entries.fill(ledger, self.inference, self.trains)
            return continuing.describe(self.inference, model, self.seed, data, info)

        if continuing.has_work_to_protect(path):
            with Ledger("") as scratch:
                continuing.refuse_changes(path, fill(scratch))
                with Ledger(path) as ledger:
                    # An earlier release may have taken records that this one refuses.
                    ledger.save(scratch.errors())
        else:
            with files.atomic(path) as partial, Ledger(partial, shown=path) as ledger:
                ledger.set("job", fill(ledger))
        return Ledger(path)

    def choose_model(self, name: str | None) -> tuple[Model, ModelInfo | None]:
        """The `model` section that goes with the model to score, and where that model is."""
        inference, model, folder = self.inference, self.model, self.folder
        trained = folder.training_config()
        # The command need not repeat how the run was trained.
        as_trained = trained.model.exported(model) if trained else model
        if not inference.needs_tokenizer:
            return dataclasses.replace(model, chat_template_args=as_trained.chat_template_args), None
        key = "inference.model" if inference.model else "model.name"
        name = name or inference.model
        if name is None and folder.model.exists():
            name = str(folder.model)
        elif name is None and trained:
            raise UserError(
                f"the training in {folder.path} has not finished, so it has no model/ to score. Finish it "
                f"first, or score the model that it started from with inference.model={trained.model.name}."
            )
        elif name is None and model.init == "random":
            raise UserError(
                "with model.init=random there is no model to score. Train one, or set inference.model."
            )
        name = name or model.name
        if is_gguf(name):
            return self._gguf(name)
        info = locate.find(name, model.revision if name == model.name else None, key)
        compatibility.check_model(inference, info, key)
        if info.name == str(folder.model):
            model = as_trained
        # A model that was trained with them has them in its own tokenizer, and no other has rows for them.
        return dataclasses.replace(model, add_tokens=[]), info

    def _gguf(self, file: str) -> tuple[Model, ModelInfo]:
        if not self.inference.is_local:
            raise UserError(f"inference={self.inference.kind} cannot run a GGUF file. Use inference=local.")
        trained = (run := lineage.run_of(file)) and run.training_config()
        variables = (trained.model.exported(self.model) if trained else self.model).chat_template_args
        return Model(self.model.name, chat_template_args=variables), locate.find_gguf(file, "inference.model")

    def _record(self, outcome: predictions.Outcome, scored: str | None, is_done: bool) -> dict[str, float]:
        """Put the outcome in summary.json. Only an inference that is done has metrics."""
        inference = self.inference
        counts = {"records": outcome.records, "errors": outcome.errors}
        counted = {f"{inference.name}/{name}": count for name, count in counts.items()}
        metrics = outcome.metrics(inference.name) | counted if is_done else {}
        entry = {
            "model": scored,
            "target": inference.kind,
            "file": self._predictions_file.name,
            "data": inference.data.location,
            "scorer": outcome.scorer or None,
            "max_new_tokens": inference.max_new_tokens,
            **counts,
            "chose_step": outcome.set_aside,
            "owed": outcome.pending,
            "truncated": outcome.truncated,
            "unfinished": outcome.unfinished,
            "confusion": outcome.confusion if is_done else None,
        }
        stale = [name for name in self.folder.summary()["metrics"] if name.startswith(f"{inference.name}/")]
        self.folder.update_summary(inference={inference.name: entry}, metrics=dict.fromkeys(stale) | metrics)
        return metrics
