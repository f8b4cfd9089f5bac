"""Plan a run's schedule: the sampler gives the weights, and the `train` section the length."""

import bisect
import math
from collections.abc import Callable
from fractions import Fraction

from mixtune.config.sampler import Sampler
from mixtune.config.sources import Mixture
from mixtune.config.training import Train
from mixtune.errors import UserError
from mixtune.mixing import samplers
from mixtune.mixing.samplers import Sizes, Sources, as_typed, listed
from mixtune.mixing.schedule import MAX_ROWS, Schedule


def make_schedule(sampler: Sampler, mixture: Mixture, train: Train, seed: int, sizes: Sizes) -> Schedule:
    module, batch_size = samplers.find(sampler.kind), train.batch_size
    names, rows = list(sizes), [size.rows for size in sizes.values()]
    notes: list[str] = []
    stages = module.stages(sampler, _sources(mixture, sizes), notes)
    trained = {name: rows[at] for at, name in enumerate(names) if any(stage.weights[at] for stage in stages)}
    caps = module.Caps(sampler, names, trained, batch_size) if hasattr(module, "Caps") else None

    wanted = math.ceil(as_typed(train.epochs) * sum(trained.values()))
    if not (train.steps or train.until or caps) and 2 * wanted <= batch_size:
        # Rounding up to a whole step would only repeat the same rows within it.
        notes.append(
            f"The one step takes {wanted} row(s), as the data cannot fill train.batch_size={batch_size}."
        )
        batch_size = wanted

    def lasting(steps: int) -> Schedule:
        by_end: dict[int, list[float]] = {}
        for weights, until in stages:
            if end := math.floor(as_typed(until) * steps + Fraction(1, 2)):
                by_end.setdefault(end, caps.weights(weights, steps) if caps else weights)
        homogeneous = sampler.batching == "homogeneous"
        return Schedule(names, rows, list(by_end), list(by_end.values()), batch_size, homogeneous, seed)

    limit = MAX_ROWS // batch_size
    most = min(limit, caps.most_steps) if caps else limit
    asked, steps, epochs = _length(train, trained, lasting, most)
    if steps > most == limit:
        raise UserError(f"{asked} makes a run of more than {MAX_ROWS:.1e} rows. Set a smaller train.steps.")
    schedule = lasting(caps.shorten(asked, epochs, notes) if caps and steps > most else steps)
    if skipped := len(stages) - len(schedule.ends):
        notes.append(
            f"{skipped} of the {len(stages)} sampler.stages would last less than one of the run's "
            f"{schedule.steps} steps and will be skipped."
        )
    schedule.notes = notes + _warnings(schedule, trained)
    return schedule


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


def _length(
    train: Train, trained: dict[str, int], lasting: Callable[[int], Schedule], most: int
) -> tuple[str, int, float]:
    """The setting that decides the run's length, and the steps and the epochs that it asks for.

    `train.until` is looked for in the first `most` steps, and else asks for one more."""
    if train.steps:
        return f"train.steps={train.steps}", train.steps, math.inf
    if train.until:
        enough = any if train.until == "first_exhausted" else all

        def used_up(steps: int) -> bool:
            drawn = lasting(steps).counts(steps)
            return enough(drawn[name] >= rows for name, rows in trained.items())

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
