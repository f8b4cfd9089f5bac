"""What the parent process sends to every rank."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mixtune.config.schema import Config
from mixtune.mixing.schedule import Schedule
from mixtune.runs.extending import Origin


@dataclass
class TrainingJob:
    config: Config
    folder: Path
    id: str  # Of the training, as in training.json.
    # Each `PreparedSource.to_dict`. A rank opens them itself, so that all learn of one that cannot.
    sources: list[dict[str, Any]]
    schedule: Schedule
    origin: Origin | None  # The run in `train.extend`.
    scores_half: bool  # Whether `train.score_every` leaves half of the records for the final score.
    teachers: dict[str, dict[str, Any]]  # As `runs.teachers` found them.
    seen: list[int] | None = None  # Those of the records to score that the sources have too.
    scored: dict[str, Any] | None = None  # For a pilot that aims at a score, the fields of its `Scored`.
