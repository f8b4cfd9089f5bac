"""Keys that say what the data is and how it is tokenized."""

from dataclasses import dataclass
from typing import Any

from mixtune.config.keys import Section, key
from mixtune.errors import UserError, suggest


@dataclass
class Records(Section):
    """Where records come from and how they become examples; shared by sources and `inference.data`."""

    path: str | None = key(None, "A file, folder, glob or fsspec URL.", path=True, free=True)
    hub: str | None = key(None, "A dataset on the Hugging Face hub.")
    split: str = key("train", "The split of a hub set or saved DatasetDict.")
    _target_: str | None = key(None, "A function that returns an iterable of dicts.")
    args: dict[str, Any] = key({}, "Keyword arguments of `_target_`.")
    version: int = key(0, "Raise it to rebuild after a change that mixtune cannot see.")
    columns: list[str] | None = key(None, "Column names, for a table with no header.")
    split_on: str = key("line", "What one example of a text file is.", choices=("line", "paragraph", "file"))
    values: dict[str, dict[str, str]] = key({}, "Replacements per field, such as `{label: {0: Negative}}`.")
    text: str | None = key(None, "Template of a text example.")
    system: str | None = key(None, "Template of the system message.")
    prompt: str | None = key(None, "Template of the user's message.")
    response: str | None = key(None, "Template of the reply.")
    max_examples: int | None = key(None, "Read at most this many examples.", minimum=1)
    shuffle: bool = key(False, "Make `max_examples` a fixed random sample instead of the first ones.")

    @property
    def location(self) -> str | None:
        return self.path or self.hub or self._target_


@dataclass
class Source(Records):
    weight: float | None = key(None, "Its weight in the mixture; 0 evaluates it and never trains.", minimum=0)
    holdout: float | None = key(None, "Held-out examples: below 1 a fraction, else a count.", minimum=0)


@dataclass
class InferenceData(Records):
    id: str | None = key(None, "The field that identifies a record; else its position, from 0.")
    label: str | None = key(None, "The field that holds the right answer.")
    raw: bool = key(False, "Skip the chat template, for prompts that are already rendered.")


@dataclass
class Mixture(Section):
    sources: dict[str, Source] = key({}, "The sources, by name.")
    score: InferenceData | None = key(None, "What to score when `inference.data` names nothing.", free=True)

    def check(self, where: str) -> None:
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
