"""Plan a run's schedule: the sampler gives the weights, and the `train` section the length."""

import bisect
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction

from mixtune.config.sampler import Sampler
from mixtune.config.sources import Mixture
from mixtune.config.training import Train
from mixtune.errors import UserError
from mixtune.mixing.caps import CannotFill, Caps, Limit
from mixtune.mixing.samplers import Sizes, Sources, as_typed, listed
from mixtune.mixing.schedule import MAX_ROWS, Schedule


def make_schedule(sampler: Sampler, mixture: Mixture, train: Train, seed: int, sizes: Sizes) -> Schedule:
    notes: list[str] = []
    asked_for, sampler = sampler, sampler.for_mixture(mixture, notes)
    section, batch_size = "sampler" if sampler is asked_for else "mixture", train.batch_size
    names, rows = list(sizes), [size.rows for size in sizes.values()]
    stages = sampler.shares(_sources(mixture, sizes), notes)
    trained = {name: rows[at] for at, name in enumerate(names) if any(stage.weights[at] for stage in stages)}
    limits_all, homogeneous = bool(sampler.epoch_limit), sampler.batching == "homogeneous"
    limits = _limits(mixture, trained, sampler.epoch_limit)

    wanted = math.ceil(as_typed(train.epochs or 1) * sum(trained.values()))
    if not (train.steps or train.until or limits_all) and 2 * wanted <= batch_size:
        # Rounding up to a whole step would only repeat the same rows within it.
        notes.append(
            f"The one step takes {wanted} row(s), as the data cannot fill train.batch_size={batch_size}."
        )
        batch_size = wanted
    caps = Caps(limits, names, trained, batch_size, homogeneous)

    def lasting(steps: int) -> Schedule:
        by_end: dict[int, list[float]] = {}
        for weights, until in stages:
            if end := math.floor(as_typed(until) * steps + Fraction(1, 2)):
                by_end.setdefault(end, weights)
        free = Schedule(names, rows, list(by_end), list(by_end.values()), batch_size, homogeneous, seed)
        drawn = free.counts(steps) if limits else {}
        if limits_all or any(drawn[name] > caps.rows(name) for name in limits):
            return dataclasses.replace(free, weights=list(caps.weights(by_end).values()))
        return free

    limit = MAX_ROWS // batch_size
    most = limit if caps.most_steps is None else min(limit, caps.most_steps)
    # A source that may not show all its rows is used up once it has shown those that it may.
    capped = [name for name in trained if mixture.sources[name].max_epochs]
    exhausted = trained | {name: min(trained[name], caps.rows(name)) for name in capped}
    asked, steps, epochs = _length(train, trained, exhausted, lasting, most)
    if steps > most == limit:
        raise UserError(f"{asked} makes a run of more than {MAX_ROWS:.1e} rows. Set a smaller train.steps.")
    schedule = lasting(caps.shorten(asked, epochs, notes) if steps > most else steps)
    if skipped := len(stages) - len(schedule.ends):
        notes.append(
            f"{skipped} of the {len(stages)} {section}.stages would last less than one of the run's "
            f"{schedule.steps} steps and will be skipped."
        )
    schedule.provisional = sampler.calibrates
    schedule.notes = notes + ([] if schedule.provisional else _warnings(schedule, trained))
    return schedule


def epoch_limit(sampler: Sampler, mixture: Mixture, sizes: Sizes) -> float:
    """The most `train.epochs` that the limits on the sources' epochs can fill."""
    rows = {name: sizes[name].rows for name in mixture.trained}
    limits = _limits(mixture, rows, sampler.epoch_limit)
    if limits.keys() != rows.keys() or not (total := sum(rows.values())):
        return math.inf
    allowed = sum(as_typed(limits[name].epochs) * rows[name] for name in limits)
    return max(0.01, math.floor(100 * allowed / total) / 100)


def _sources(mixture: Mixture, sizes: Sizes) -> Sources:
    if not sizes:
        raise UserError("the mixture has no source. Choose one with mixture=NAME or mixture=file.")
    sources = Sources(sizes, {name: mixture.sources[name].weight for name in sizes})
    for name in sources.trained:
        if not sizes[name].rows:
            raise UserError(
                f"source '{name}' has no row to train on. Lower mixture.sources.{name}.holdout, or set "
                f"mixture.sources.{name}.weight=0 to only evaluate it."
            )
    return sources


def _limits(mixture: Mixture, trained: Iterable[str], for_all: float | None) -> dict[str, Limit]:
    """The lower of the sampler's limit and the source's own."""
    limits = {}
    for name in trained:
        stated = {
            "sampler.max_epochs": for_all,
            f"mixture.sources.{name}.max_epochs": mixture.sources[name].max_epochs,
        }
        if given := [Limit(key, epochs) for key, epochs in stated.items() if epochs]:
            limits[name] = min(given, key=lambda limit: limit.epochs)
    return limits


def _length(
    train: Train,
    trained: Mapping[str, int],
    exhausted: Mapping[str, float],
    lasting: Callable[[int], Schedule],
    most: int,
) -> tuple[str, int, float]:
    """The setting that decides the run's length, and the steps and the epochs that it asks for.

    `train.until` is looked for in the first `most` steps, and else asks for one more."""
    if train.steps:
        return f"train.steps={train.steps}", train.steps, math.inf
    if train.until:
        enough = any if train.until == "first_exhausted" else all

        def used_up(steps: int) -> bool:
            try:
                drawn = lasting(steps).counts(steps)
            except CannotFill:
                return True  # No longer run can be filled either.
            return enough(drawn[name] >= rows for name, rows in exhausted.items())

        return f"train.until={train.until}", 1 + bisect.bisect_left(range(1, most + 1), True, key=used_up), 1
    steps = math.ceil(as_typed(train.epochs) * sum(trained.values()) / train.batch_size)
    return f"train.epochs={train.epochs:g}", steps, train.epochs


def _warnings(schedule: Schedule, trained: dict[str, int]) -> list[str]:
    warnings = []
    drawn = schedule.counts(schedule.steps)
    if undrawn := [name for name in trained if not drawn[name]]:
        warnings.append(
            f"The run is too short to reach a draw from {listed(undrawn)}. Raise the weight or train longer."
        )
    small = [name for name, rows in trained.items() if drawn[name] and rows < schedule.batch_size]
    if schedule.homogeneous and small:
        warnings.append(
            f"A one-source batch of {schedule.batch_size} rows repeats rows of {listed(small)}, "
            "as there are fewer."
        )
    return warnings
