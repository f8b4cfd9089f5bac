"""Read a mixture and what it is scored on, and run the checks that need no model."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from mixtune.audit import overlap, private, replies
from mixtune.audit.collection import Collection, Item, Reading
from mixtune.audit.findings import KINDS, Finding
from mixtune.config.schema import Config
from mixtune.data import exclusions
from mixtune.data.builder.build import Input
from mixtune.data.copies.texts import Text, joined
from mixtune.data.prepare import format_of, inputs_of
from mixtune.inference.entries import read_entries
from mixtune.launch import local
from mixtune.runs import benchmarks


class Audited(NamedTuple):
    collection: Collection
    item: Input
    excluded: list[int]  # The records that it leaves out already.


@dataclasses.dataclass
class Audit:
    sources: list[Audited]
    scored: list[Collection]
    findings: list[Finding] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)  # What was not checked.

    @property
    def collections(self) -> list[Collection]:
        return [source.collection for source in self.sources]

    @property
    def trained(self) -> list[Collection]:
        return [source.collection for source in self.sources if source.item.source.weight != 0]

    def add(self, findings: list[Finding]) -> None:
        found = self.findings + [finding for finding in findings if finding.records or finding.detail]
        self.findings = sorted(found, key=lambda finding: list(KINDS).index(finding.kind))


def read(config: Config, most: int | None = None) -> Audit:
    """With `most`, only so many examples of each source, and nothing that is scored."""
    audit, endless = Audit([], []), config.tokenization.stream_limit
    inputs = [inputs_of(config, name) for name in config.mixture.sources]
    lists = [exclusions.read(items[0], config.cache_dir).tolist() for items in inputs]
    for (item, *evaluated), excluded in zip(inputs, lists, strict=True):
        kind = format_of(config, item)
        collection = Reading(item, kind, excluded, most, endless).collect(item.name)
        audit.sources.append(Audited(collection, item, excluded))
        for part in evaluated if most is None else ():
            audit.scored.append(Reading(part, kind, (), None, endless).collect(f"{item.name}/eval"))
        if item.source.weight == 0 and not evaluated and most is None:
            audit.scored.append(collection)
    if most is None and config.inference.data.location:
        prompts = (entry.prompt for entry in read_entries(config.inference.data))
        audit.scored.append(_asked(config.inference.name, [joined(prompt or "") for prompt in prompts]))
    if most is None and config.benchmark.tasks:
        tasks = local.run_ranks("mixtune.inference.harness:questions", config.benchmark, use_gpus=False)
        audit.scored += [_asked(f"{benchmarks.NAME}/{task}", texts) for task, texts in tasks.items()]
    return audit


def _asked(name: str, prompts: list[str]) -> Collection:
    return Collection.of(name, ((at, Item(Text(prompt, ""))) for at, prompt in enumerate(prompts) if prompt))


def run(audit: Audit) -> None:
    trained = list(filter(len, audit.trained))
    with ThreadPoolExecutor(1) as beside:  # Its time is spent in Arrow, without the GIL.
        found = beside.map(private.check, audit.collections)
        audit.add(
            overlap.leaks(trained, audit.scored) + overlap.duplicates(trained) + overlap.conflicts(trained)
        )
        for source, privates in zip(audit.collections, found, strict=True):
            audit.add(replies.check(source) + privates)
