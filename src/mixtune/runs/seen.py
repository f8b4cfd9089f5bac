"""Which of the records that score a model its training had too, as copies or near-copies."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mixtune import console
from mixtune.config.objective import Format
from mixtune.config.schema import Config
from mixtune.config.training import Model
from mixtune.data import notes
from mixtune.data.builder.identity import identify_tokenizer
from mixtune.data.copies.search import Finder, Search
from mixtune.data.copies.template import Template
from mixtune.data.copies.texts import Shards, Spelling, Strings, Text, Tokens, joined
from mixtune.data.examples.messages import Messages
from mixtune.data.prepare import prepare
from mixtune.data.readers.chunks import BadRecord
from mixtune.data.store import index, integrity
from mixtune.data.store.rows import Rows
from mixtune.data.tokenizer import Tokenizer, load_tokenizer
from mixtune.errors import UserError
from mixtune.runs import continuing, lineage, stored
from mixtune.runs.folder import RunFolder

Prompt = Messages | str | None
_AT_ONCE = 2**15  # Prompts, in one pass over the training data.


@dataclasses.dataclass
class Training:
    """That in `folder`, which may be only planned, with those of the models that it began from."""

    folder: Path
    asked: Model  # Of this command. No code runs that only a stored config names.
    cache_dir: str

    def seen(self, prompts: Iterable[Prompt]) -> set[int] | None:
        """The numbers of those that it had, or None, with a notice, if that cannot be told."""
        found, numbered = set[int](), enumerate(prompts)
        try:
            runs = list(self._lineage())
            while some := dict(itertools.islice(numbered, _AT_ONCE)):
                first, asked = min(some), list(some.values())
                found |= {first + at for run, config in runs for at in self._seen_by(run, config, asked)}
        except (UserError, OSError) as error:
            console.notice(f"it is not known how many of these records training saw: {error}")
            return None
        return found

    def _lineage(self) -> Iterator[tuple[RunFolder, Config]]:
        last = RunFolder(self.folder)
        runs = [last]
        for ancestor in lineage.before(last):
            if found := lineage.find(ancestor, last):
                runs.append(found)
            else:
                stored.tell(f"{ancestor['folder']} is gone, so what that training saw is not counted.")
        for run in runs:
            config = continuing.pinned(run.training_config() or run.read_config(), run)
            is_allowed = config.model.trust_remote_code and self.asked.trust_remote_code
            tokenizer = self.asked.tokenizer if config.model.tokenizer._target_ else config.model.tokenizer
            model = dataclasses.replace(config.model, trust_remote_code=is_allowed, tokenizer=tokenizer)
            yield run, dataclasses.replace(config, model=model, cache_dir=self.cache_dir)

    def _seen_by(self, run: RunFolder, config: Config, prompts: list[Prompt]) -> list[int]:
        plan = run.plan()
        is_open = "provisional" in plan or "pilot" in plan  # The baseline is scored before the pilot.
        trained = {name: x for name, x in plan["sources"].items() if x["weight"] or is_open}
        trained = {name: source for name, source in trained.items() if name in config.mixture.trained}
        note = notes.path(
            self.cache_dir, "seen", [(x.get("fingerprint"), x["rows"]) for x in trained.values()], prompts
        )
        if not (known := notes.recall(note)):
            places = [source.get("cache") for source in trained.values()]
            if not all(place and _is_cached(place) for place in places):
                places = _prepared_again(run, config, trained)
            known = {"seen": _search(places, config, _tokenizer(run, config), prompts)}
            with suppress(OSError):  # Scoring needs no cache that it can write to.
                notes.remember(note, **known)
        return known["seen"]


def _is_cached(place: dict[str, Any]) -> bool:
    has_index = integrity.finished(Path(place["index"]).parent, "index.json")
    return bool(has_index and integrity.finished(Path(place["shards"]), "source.json"))


def _prepared_again(run: RunFolder, config: Config, trained: dict[str, Any]) -> list[dict[str, Any]]:
    if not all(x.path and "://" not in x.path and not x.transform for x in config.mixture.sources.values()):
        raise UserError(
            f"the cache has lost the data of {run.path}. Its command with task=prepare restores it."
        )
    sources = prepare(config, continuing.versions(config, run))
    for name, planned in trained.items():
        if planned.get("fingerprint") != sources[name].fingerprint:
            raise UserError(
                f"the cache has lost the data of {run.path}, and source '{name}' has changed since."
            )
    return [sources[name].train.to_dict() for name in trained]


def _tokenizer(run: RunFolder, config: Config) -> Tokenizer:
    with suppress(UserError):  # The model that it began from may be gone, or have changed.
        tokenizer, key = identify_tokenizer(config.model, config.cache_dir)
        if continuing.noted(run, "tokenizer") in (None, key):
            return tokenizer
    return load_tokenizer(dataclasses.replace(config.model.exported(Model()), add_tokens=[]), str(run.model))


def _search(places: list[Any], config: Config, tokenizer: Tokenizer, prompts: list[Prompt]) -> list[int]:
    asked = {at: prompt for at, prompt in enumerate(prompts) if prompt}
    # Bare, as a plain text would hold it, and as a conversation does.
    forms = [[joined(prompt) for prompt in asked.values()]]
    if config.objective.examples.has_chat_template:
        forms.append([_rendered(prompt, tokenizer) for prompt in asked.values()])
    sets = [[Text(tokenizer.specials.sub(" ", text), "") for text in texts] for texts in forms]
    finder = Finder([(texts, Template.of(Strings.of(texts))) for texts in sets])
    alike = {query: queries for queries in zip(*finder.numbers, strict=True) for query in queries}
    found, spelling = set[int](), Spelling(tokenizer)
    has_classes = config.objective.examples is Format.CLASSES
    for place in places:
        folder, rows = Path(place["shards"]), Rows(**place)
        shards = Shards.open(folder, notes.recall(folder / "source.json"), spelling, has_classes)
        is_tagged = Path(place["index"], "tags.bin").exists()
        starts = np.sort(rows.locate(np.arange(len(rows)))[0])
        search = Search(finder, Template.of(Tokens(shards, index.spaced(folder, is_tagged))), found)
        for block in index.read_blocks(folder, is_tagged)():
            ends = block["start"] + block["length"]
            is_trained = starts.searchsorted(block["start"]) < starts.searchsorted(ends)
            whole = Tokens(shards, index.distinct(block[is_trained]))
            for match in itertools.chain(search.matches(whole), search.matches(whole.turns())):
                found.update(alike[match.query])
    return [at for at, *queries in zip(asked, *finder.numbers, strict=True) if found.intersection(queries)]


def _rendered(prompt: Messages | str, tokenizer: Tokenizer) -> str:
    with suppress(BadRecord):  # Its inference will say what the template has against it.
        return prompt if isinstance(prompt, str) else tokenizer.render_prompt(prompt)
    return joined(prompt)
