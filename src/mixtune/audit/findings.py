"""What a check finds."""

import dataclasses
from typing import NamedTuple

from mixtune.audit.collection import Collection


class Kind(NamedTuple):
    title: str
    advice: str
    is_excluded: bool = True  # By the source's main list.


KINDS = {
    "leak": Kind("Copies of records that are scored", "A score on those records flatters the model."),
    "duplicate": Kind("Duplicates", "Each repeats an earlier record, which is not listed."),
    "conflict": Kind(
        "One prompt, different labels", "The list spares a majority, and replies in free words."
    ),
    "mismatch": Kind("Replies to another prompt", "The prompt makes the reply no likelier than others do."),
    "wrong_label": Kind(
        "Likely wrong labels", "The other records suggest another class. Some will be right."
    ),
    "empty": Kind("Empty records", "Training drops these by itself."),
    "looping": Kind("Replies that loop", "A model learns to repeat itself from these."),
    "cut_off": Kind("Replies that are cut off", "A model learns to stop early from these."),
    "secret": Kind("Keys and passwords", "A model can repeat them. Revoke them, as well as excluding them."),
    "personal": Kind("Personal data", "A model can repeat it. Much of it may be invented or public.", False),
    "imbalance": Kind("Unbalanced classes", "Judge by macro_f1, or give a rare class its own source.", False),
    "length_bias": Kind("Preferences that follow length", "The model may learn length, not quality.", False),
}


class Case(NamedTuple):
    at: int  # The example, in its collection.
    match: int = -1  # The one that it goes with, in the finding's `other`.
    remark: str = ""
    is_spared: bool = False  # By the lists for `exclude`.


@dataclasses.dataclass
class Finding:
    kind: str
    source: Collection
    cases: list[Case] = dataclasses.field(default_factory=list)  # The worst first.
    other: Collection | None = None
    detail: str = ""

    def by_record(self) -> dict[int, Case]:
        """In order. A record may have several examples, of which the worst stands for it."""
        return dict(sorted({int(self.source.records[case.at]): case for case in self.cases[::-1]}.items()))

    @property
    def records(self) -> list[int]:
        return self.source.empty if self.kind == "empty" else list(self.by_record())

    @property
    def to_exclude(self) -> list[int]:
        spared = {record for record, case in self.by_record().items() if case.is_spared}
        return [record for record in self.records if record not in spared]

    def to_dict(self) -> dict[str, object]:
        other, cases = self.other, self.by_record().values()
        found = {"kind": self.kind, "source": self.source.name, "records": self.records}
        more: dict[str, object] = {"other": other and other.name}
        if other:
            more["matches"] = [int(other.records[case.match]) for case in cases]
        return found | more | ({"detail": self.detail} if self.detail else {})
