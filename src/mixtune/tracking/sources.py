"""What MLflow is told of a run's sources: their parameters, datasets and planned shares."""

import itertools
import json
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag

from mixtune.config.sources import Source
from mixtune.redaction import redact
from mixtune.runs import text
from mixtune.tracking import names

# Each point and parameter is a row of MLflow's database, and with more sources than this they would take
# more CPU than a small model's training.
FEW = 16
_FACTS = {"weight": "share", "examples": "examples", "tokens": "tokens", "rows": "rows", "epochs": "epochs"}


def add_parameters(setup: dict[str, Any], sources: dict[str, dict[str, Any]]) -> None:
    """Add the `sources` of plan.json to the config's values."""
    facts = _FACTS
    if len(sources) > FEW:  # Of each, only the keys that it sets and its share. plan.json has its size.
        facts, defaults = {"weight": "share"}, vars(Source())
        for source in setup.get("mixture", {}).get("sources", {}).values():
            for key in [key for key, value in source.items() if value == defaults.get(key)]:
                del source[key]
    # MLflow's plot starts with the first parameters that differ; `source` sorts after their causes.
    setup["source"] = {
        name: {shown: source[fact] for fact, shown in facts.items()} for name, source in sources.items()
    }


def planned_share(stages: list[dict[str, Any]], source: str, step: int) -> float:
    """The share of all rows through `step` that the plan gives to `source`."""
    ends = [0, *(min(stage["last_step"], step) for stage in stages)]
    lengths = (end - start for start, end in itertools.pairwise(ends))
    return sum(length * stage["shares"][source] for length, stage in zip(lengths, stages, strict=True)) / step


def dataset(name: str, source: dict[str, Any]) -> DatasetInput:
    location = redact(str(source.get("location", "")))
    profile = {"num_rows": source["examples"], "tokens": source["tokens"]}
    context = "training" if source["weight"] else "eval"
    return _input(name, location, str(source.get("fingerprint", location)), profile, context)


def scored(name: str, inference: dict[str, Any]) -> DatasetInput:
    """`inference` is an entry of summary.json."""
    location, profile = redact(str(inference.get("data", ""))), {"num_rows": inference.get("records")}
    return _input(name, location, f"{location} {profile}", profile, "eval")


def _input(name: str, location: str, identity: str, profile: dict[str, Any], context: str) -> DatasetInput:
    dataset = Dataset(
        name=names.shorten(name),
        digest=text.digest(identity),
        source_type="local" if location.startswith("/") else "external",
        source=json.dumps({"uri": location}),
        profile=json.dumps(profile),
    )
    return DatasetInput(dataset, [InputTag("mlflow.data.context", context)])
