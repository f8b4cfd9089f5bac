"""The shares that a sampler's pilot chose. training.json holds them, and plan.json repeats them."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from mixtune import files
from mixtune.config.schema import Config
from mixtune.config.sources import Mixture, Stage
from mixtune.mixing.calibration import Calibration, Stages
from mixtune.mixing.plan import make_schedule
from mixtune.mixing.samplers import Sizes
from mixtune.mixing.samplers.staged import Staged
from mixtune.mixing.schedule import Schedule
from mixtune.runs.folder import RunFolder

FORMAT_VERSION = 2  # Version 1 has no steering, and its findings have `effects` and `losses`.
Decision = dict[str, Any]


def make(config: Config, planned: Schedule, calibration: Calibration) -> Decision:
    return {
        "format_version": FORMAT_VERSION,
        "steps": planned.steps,
        "batch_size": planned.batch_size,
        "stages": [vars(stage) for stage in as_config(config.mixture, calibration.stages)],
        "cost": calibration.cost,
        "targets": calibration.targets,
        "is_scored": config.aims_at_scores,
        "steering": {"planned": calibration.stages} if config.sampler.steers(config) else None,
    }


def revised(decision: Decision, mixture: Mixture, stages: Stages, state: dict[str, Any]) -> Decision:
    """With the stages that the steering has chosen so far, and those that it expects."""
    listed = [vars(stage) for stage in as_config(mixture, stages)]
    return decision | {"stages": listed, "steering": decision["steering"] | state}


def listed(stages: Iterable[Mapping[str, Any]]) -> Stages:
    """From the stages of a schedule or of plan.json."""
    return [(stage["last_step"], stage["shares"]) for stage in stages]


def as_config(mixture: Mixture, stages: Stages) -> list[Stage]:
    """The stages that give these shares once they are multiplied by the mixture's weights."""
    sources = mixture.trained

    def weights(shares: dict[str, float]) -> dict[str, float]:
        raw = {name: shares.get(name, 0.0) / (spec.weight or 1) for name, spec in sources.items()}
        return {name: float(f"{weight:.4g}") for name, weight in raw.items()}

    return [Stage(end / stages[-1][0], weights(shares)) for end, shares in stages]


def schedule(config: Config, sizes: Sizes, decision: Decision) -> Schedule:
    """Built as sampler/replay.yaml would build it, so that the two have the same batches."""
    stages = [Stage(**stage) for stage in decision["stages"]]
    sampler = Staged(batching=config.sampler.batching, stages=stages)
    train = dataclasses.replace(config.train, steps=decision["steps"], batch_size=decision["batch_size"])
    return dataclasses.replace(make_schedule(sampler, config.mixture, train, config.seed, sizes), notes=[])


def read(folder: RunFolder) -> Decision | None:
    if decision := files.read_json(folder.training_file).get("decision"):
        files.check_version(decision, FORMAT_VERSION, folder.training_file)
    return decision


def for_plan(decision: Decision) -> dict[str, Any]:
    return {"pilot": {name: decision[name] for name in ("cost", "targets", "steering") if name in decision}}


def store(folder: RunFolder, decision: Decision, decided: Schedule) -> None:
    """On rank 0, before any step that it decides."""
    batching = "homogeneous" if decided.homogeneous else "mixed"
    replay: dict[str, Any] = {
        "sampler": {"kind": "staged", "batching": batching, "stages": decision["stages"]},
        "train": {name: decision[name] for name in ("steps", "batch_size")},
    }
    if decision.get("is_scored"):  # With it, the same half of the records is reported.
        replay["train"]["select"] = "last"
    header = "# @package _global_\n# The shares that the sampler's pilot chose.\n"
    files.write_text(folder.replay_file, header + yaml.safe_dump(replay, sort_keys=False, allow_unicode=True))
    plan, shares, epochs = folder.plan(), decided.shares, decided.epochs
    for name, source in plan["sources"].items():
        source.update(weight=shares[name], epochs=epochs[name])
    plan.pop("provisional", None)
    files.write_json(folder.plan_file, plan | {"stages": decided.stages} | for_plan(decision))
    folder.write_training(decision=decision)
