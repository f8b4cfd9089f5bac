"""What is scored beside the answer's correctness. Scorers work side by side, each turned on by its keys.

A scorer is a folder. Its `__init__.py` defines one `ScorerConfig`, whose keys become keys of
`inference.scoring`, and imports no heavy library. Its `metric.py` has a `create(config, reader) -> Metric`.
"""

from dataclasses import dataclass

from mixtune.config.keys import Section


@dataclass
class ScorerConfig(Section):
    @property
    def scores_unlabelled(self) -> bool:
        """Whether it gives a score to records that have no label."""
        return False

    def check_unlabelled(self, where: str) -> None:
        """Refuse keys that need a label. `where` is the inference's dotted key."""
