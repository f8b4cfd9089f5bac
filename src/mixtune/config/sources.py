"""Keys that say what the data is and how it is tokenized."""

import codecs
import itertools
import os
import re
from dataclasses import dataclass
from typing import Any

from mixtune.config.keys import Affects, Section, chosen_key, key
from mixtune.config.scoring import Reward
from mixtune.config.training import absolute_if_local
from mixtune.errors import UserError, suggest
from mixtune.redaction import public

BASE = "base"  # As a source's teacher.
FILTER_TESTS = ("in", "not", "min", "max", "min_length", "max_length", "matches")
_TEMPLATES = ("text", "system", "prompt", "response", "chosen", "rejected")
_HEAD_NAME = re.compile(r"\w[\w+ .-]{0,79}")
_TEMPLATE_PART = re.compile(r"\{\{|\}\}|\{([^{}\n\"]+)\}|[{}]")


@dataclass
class Stage(Section):
    until: float = key(1.0, "The fraction of the run at which this stage ends.", above=0, maximum=1)
    weights: dict[str, float] = key({}, "Weight per source during this stage; 0 where omitted.", minimum=0)


def check_order(stages: list[Stage], where: str) -> None:
    for index, (before, stage) in enumerate(itertools.pairwise(stages), 1):
        if stage.until <= before.until:
            raise UserError(
                f"{where}.stages.{index}.until is {stage.until:g}, but the stage before it ends at "
                f"{before.until:g}. List the stages in order, each with a larger `until`."
            )
    if stages and stages[-1].until != 1:
        raise UserError(
            f"{where}.stages.{len(stages) - 1}.until is {stages[-1].until:g}, which leaves the "
            "end of the run without weights. Set it to 1, or add a stage."
        )


def parse_template(template: str, where: str) -> list[str]:
    """Literal text and field names in turn, starting and ending with text."""
    parts, position = [""], 0
    for match in _TEMPLATE_PART.finditer(template):
        parts[-1] += template[position : match.start()]
        position = match.end()
        if match[1]:
            parts += [match[1].strip(), ""]
        elif len(match[0]) == 2:
            parts[-1] += match[0][0]
        else:
            raise UserError(
                f"{where}: the '{match[0]}' at character {position} is not part of a {{field}}. "
                "Double it for a literal brace."
            )
    parts[-1] += template[position:]
    return parts


@dataclass
class Records(Section):
    """Where records come from and how they become examples; shared by sources and `inference.data`."""

    path: str | None = key(None, "A file, folder, glob or fsspec URL.", path=True, affects=Affects.SETUP)
    hub: str | None = key(None, "A dataset on the Hugging Face hub.")
    config: str | None = key(None, "The configuration (subset) of a hub set.")
    split: str | None = key(
        None,
        "The split to read; else `train` of a hub set or DatasetDict, and all of a folder or archive.",
        unset_like="train",
    )
    revision: str | None = key(None, "A branch, tag or commit of a hub set.")
    streaming: bool = key(False, "Stream a hub set instead of downloading it first.", affects=Affects.SPEED)
    _target_: str | None = key(None, "A function that returns an iterable of dicts.")
    args: dict[str, Any] = key({}, "Keyword arguments of `_target_`.")
    version: int = key(0, "Raise it to rebuild after a change that mixtune cannot see.")
    format: str | None = key(
        None,
        "The files' format; else from their names.",
        choices=("text", "json", "jsonl", "csv", "tsv", "parquet", "arrow", "xlsx", "zip"),
    )
    encoding: str | None = key(None, "The files' encoding; else UTF-8, UTF-16 or cp1252, as detected.")
    delimiter: str | None = key(None, "The character between a table's cells, or `tab`; else detected.")
    quotes: bool = key(True, "Whether a table's cells may be enclosed in double quotes.")
    columns: list[str] | None = key(None, "Column names, for a table with no header.")
    sheet: list[str] | None = key(None, "The sheets of a workbook; else the one that has the columns.")
    field: str | None = key(None, "The key of a JSON file's top-level object that holds the records.")
    split_on: str = key("line", "What one example of a text file is.", choices=("line", "paragraph", "file"))
    transform: str | None = key(None, "A function from a record to new fields, or to None to drop it.")
    transform_args: dict[str, Any] = key({}, "Keyword arguments of `transform`.")
    filter: dict[str, Any] = key({}, "Keep records that pass, such as `{lang: [en, fr], score: {min: 3}}`.")
    values: dict[str, dict[str, str]] = key({}, "Replacements per field, such as `{label: {0: Negative}}`.")
    text: str | None = key(None, "Template of a text example.")
    system: str | None = key(None, "Template of the system message.")
    prompt: str | None = key(None, "Template of the user's message.")
    response: str | None = key(None, "Template of the reply.")
    special_tokens: str = key(
        "text", "What a special token that the data spells out becomes.", choices=("text", "control")
    )
    on_error: str = key("stop", "Stop at a broken record, or skip and count it.", choices=("stop", "skip"))
    max_examples: int | None = key(None, "Use at most this many examples.", minimum=1)
    shuffle: bool | None = chosen_key(
        "Make `max_examples` a fixed random sample, not the first ones. Unset, all but streams do.", False
    )

    @property
    def location(self) -> str | None:
        """For messages and records, so without what a signed URL holds."""
        return public(self.path) or self.hub or self._target_

    def samples(self, is_sized: bool = True) -> bool:
        """Whether a limit takes a random sample. `is_sized` is false for a `_target_` that may be endless."""
        if self.shuffle is None:
            has_limit = self.max_examples or getattr(self, "max_tokens", None)
            return bool(has_limit) and is_sized and not self.streaming
        return self.shuffle

    @property
    def stated_split(self) -> str | None:
        """Whoever names a split to evaluate on does not mean to train on it."""
        return self.split or ("train" if getattr(self, "eval_split", None) else None)

    def templates(self, where: str) -> dict[str, list[str]]:
        """The templates that are set, parsed."""
        given = {name: getattr(self, name, None) for name in _TEMPLATES}.items()
        return {name: parse_template(text, f"{where}.{name}") for name, text in given if text is not None}

    def check(self, where: str) -> None:
        if sum(bool(place) for place in (self.path, self.hub, self._target_)) > 1:
            raise UserError(f"{where}: set only one of path, hub and _target_.")
        templates = self.templates(where)
        if "text" in templates and len(templates) > 1:
            raise UserError(f"{where}: set either text, or prompt and response (with system), not both.")
        if "response" in templates and "prompt" not in templates:
            raise UserError(f"{where}.response needs {where}.prompt. For plain text, use {where}.text.")
        needs = {"args": "_target_", "transform_args": "transform"}
        needs |= dict.fromkeys(("config", "revision", "streaming"), "hub")
        needs |= dict.fromkeys(("format", "encoding", "delimiter", "columns", "sheet", "field"), "path")
        for name, needed in needs.items():
            if self.location and getattr(self, name) and not getattr(self, needed):
                raise UserError(f"{where}.{name} has no effect without {where}.{needed}. Remove it.")
        is_bad = len(self.delimiter or "") != 1 or self.delimiter in ('"', "\n", "\r")
        if is_bad and self.delimiter not in (None, "tab", "\\t"):
            raise UserError(f"{where}.delimiter must be one character or 'tab', not {self.delimiter!r}.")
        try:
            b"\0\0\0\0".decode(codecs.lookup(self.encoding or "utf-8").name, "ignore")
        except (LookupError, UnicodeError):
            raise UserError(
                f"{where}.encoding: '{self.encoding}' is not a text encoding, such as utf-8, cp1251 or gbk."
            ) from None
        for name, tests in self.filter.items():
            for test, value in tests.items() if isinstance(tests, dict) else ():
                _check_filter(test, value, f"{where}.filter.{name}")


def _check_filter(test: str, value: Any, where: str) -> None:
    if test not in FILTER_TESTS:
        raise UserError(f"{where}: there is no test '{test}'. {suggest(str(test), FILTER_TESTS)}")
    try:
        if test == "matches":
            re.compile(str(value))
        elif test not in ("in", "not"):
            float(value)
    except re.error as error:
        raise UserError(f"{where}.matches is not a regular expression: {error}.") from None
    except (TypeError, ValueError):
        raise UserError(f"{where}.{test} must be a number, not {value!r}.") from None


@dataclass
class Source(Records):
    chosen: str | None = key(None, "Template of the preferred reply.")
    rejected: str | None = key(None, "Template of the other reply.")
    label: str | None = key(
        None, "The field with a prompt's right answer; or with a class, or a reply's verdict, else `label`."
    )
    reward: list[Reward] | None = key(
        None, "The keys of `inference.scoring`, or a list of such, each with a `weight`; else by `label`."
    )
    teacher: str | None = key(
        None,
        "A model, adapter or run to learn from; `base` is the model that the run began with.",
    )
    head: str | None = key(None, "The classifier's head that it trains; else one for each set of labels.")
    max_tokens: int | None = key(None, "Use whole examples up to this many tokens.", minimum=1)
    weight: float | None = key(None, "Its weight in the mixture; 0 evaluates it and never trains.", minimum=0)
    max_epochs: float | None = key(None, "The most passes over it, under any sampler.", above=0)
    holdout: float | None = key(
        None, "Held-out examples: below 1 a fraction, else a count; else chosen from its size.", minimum=0
    )
    eval_path: str | None = key(
        None, "Evaluate on this file instead of a holdout.", path=True, affects=Affects.SETUP
    )
    eval_split: str | None = key(None, "Evaluate on this split instead of a holdout.")
    exclude: list[Any] = key([], "Records to leave out: numbers from 0, or lists that `task=audit` wrote.")

    def __post_init__(self) -> None:
        self.exclude = [
            (int(x) if x.isdecimal() else os.path.abspath(os.path.expanduser(x))) if isinstance(x, str) else x
            for x in self.exclude
        ]
        if self.teacher and self.teacher != BASE:
            self.teacher = absolute_if_local(self.teacher)

    @property
    def has_taught_prompts(self) -> bool:
        """Whether its templates leave the replies to the student, for a teacher to grade."""
        return bool(self.teacher) and self.prompt is not None and self.response is None

    @property
    def is_rewarded(self) -> bool:
        """Under an objective that has rewards."""
        return bool(self.reward or self.label)

    def check(self, where: str) -> None:
        super().check(where)
        if self.teacher and (self.is_rewarded or self.chosen is not None):
            raise UserError(
                f"{where}: a source with a teacher can have no label, reward or preference. Make two."
            )
        for at, reward in enumerate(self.reward or ()):
            if reward.needs_label and not self.label:
                raise UserError(f"{where}.reward.{at} compares a reply with a label. Set {where}.label.")
        if (self.chosen is None) != (self.rejected is None):
            raise UserError(f"{where}: set both chosen and rejected, or neither.")
        if self.chosen is not None and (self.response is not None or self.label):
            raise UserError(f"{where}: set either chosen and rejected, or response and label, not both.")
        if self.head is not None and not _HEAD_NAME.fullmatch(self.head):
            raise UserError(f"{where}.head names a folder. Use up to 80 letters, digits, '_', '-' and '.'.")
        for entry in self.exclude:
            if not isinstance(entry, str) and not (type(entry) is int and 0 <= entry < 2**63):
                raise UserError(
                    f"{where}.exclude takes numbers of records, from 0, and files; not {entry!r}."
                )
        if self.reward == []:
            raise UserError(f"{where}.reward is an empty list. Give a reward, or remove the key.")
        if self.holdout and self.holdout > 1 and self.holdout % 1:
            raise UserError(f"{where}.holdout must be a fraction below 1 or a whole number.")
        if sum(bool(part) for part in (self.holdout, self.eval_path, self.eval_split)) > 1:
            raise UserError(f"{where}: set only one of holdout, eval_path and eval_split.")


@dataclass
class InferenceData(Records):
    id: str | None = key(None, "The field that identifies a record; else its position, from 0.")
    label: str | None = key(None, "The field that holds the right answer.")
    raw: bool = key(False, "Skip the chat template, for prompts that are already rendered.")


@dataclass
class Mixture(Section):
    sources: dict[str, Source] = key({}, "The sources, by name.")
    score: InferenceData | None = key(
        None, "What to score when `inference.data` names nothing.", affects=Affects.SETUP
    )
    stages: list[Stage] = key([], "Factors on the weights that change during the run, for `sampler=weights`.")
    keep_copies: bool = key(False, "Train on copies of held-out examples too, which are otherwise dropped.")

    @property
    def trained(self) -> dict[str, Source]:
        """All but the sources with weight 0, which are only evaluated."""
        return {name: source for name, source in self.sources.items() if source.weight != 0}

    def check(self, where: str) -> None:
        check_order(self.stages, where)
        located = [name for name, source in self.sources.items() if source.location]
        for name in self.sources.keys() - located:
            raise UserError(
                f"source '{name}' has no data: set {where}.sources.{name}.path, .hub or ._target_. "
                + suggest(name, located)
            )


@dataclass
class Tokenization(Section):
    kind: str = key(
        "auto", "Set by the `tokenization` group.", choices=("auto", "threads", "processes", "ray")
    )
    workers: int | None = key(None, "Threads, processes or Ray tasks; else the CPUs available.", minimum=1)
    address: str | None = key(
        None, "A Ray cluster; else `launcher.address`, RAY_ADDRESS or a new local one.", used_by=("ray",)
    )
    fast_engine: bool = key(True, "Use `fastokens` where it gives the ids of `tokenizers`.")
    stream_limit: int = key(
        1_000_000, "Records after which an unbounded `_target_` counts as endless.", minimum=1
    )


@dataclass
class Cache(Section):
    clear: bool = key(False, "Under `task=cache`, empty the token cache.")
