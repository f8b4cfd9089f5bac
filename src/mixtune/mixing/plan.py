"""From the config and the sources' sizes to a run's schedule."""

import bisect
import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction

from mixtune.config.sampler import Sampler
from mixtune.config.schema import Config
from mixtune.data.prepared import PreparedSource
from mixtune.errors import UserError
from mixtune.imports import load_target
from mixtune.mixing import rules
from mixtune.mixing.schedule import MAX_ROWS, Schedule


@dataclasses.dataclass(frozen=True)
class Size:
    """Of a source's training part."""

    examples: int
    tokens: int
    rows: int


Sizes = Mapping[str, Size | PreparedSource]


def make_schedule(config: Config, sizes: Sizes) -> Schedule:
    sampler, batch_size = config.sampler, config.train.batch_size
    if not sizes:
        raise UserError("the mixture has no source. Choose one with mixture=NAME or mixture=file.")
    names, rows = list(sizes), [size.rows for size in sizes.values()]
    notes: list[str] = []
    stages = _stages(config, sizes, notes)
    trained = {name: rows[at] for at, name in enumerate(names) if any(weights[at] for _, weights in stages)}
    homogeneous = sampler.batching == "homogeneous"

    wanted = math.ceil(_decimal(config.train.epochs) * sum(trained.values()))
    by_epochs = not (config.train.steps or config.train.until or sampler.kind == "unimax")
    if by_epochs and 2 * wanted <= batch_size:
        # Rounding up to a whole step would only repeat the same rows within it.
        notes.append(
            f"The one step takes {wanted} row(s), as the data cannot fill train.batch_size={batch_size}."
        )
        batch_size = wanted

    caps: list[int] = []
    most = MAX_ROWS // batch_size
    draws_per_step = 1 if homogeneous else batch_size
    if sampler.kind == "unimax":
        caps = [_cap(config, name, trained[name]) if name in trained else 0 for name in names]
        most = min(most, sum(caps) // draws_per_step)

    def lasting(steps: int) -> Schedule:
        by_end: dict[int, list[float]] = {}
        for until, weights in stages:
            if caps:
                # The quota meets whole numbers that add up to the run exactly, so no cap is overshot.
                amounts = rules.unimax(caps, steps * draws_per_step, weights)
                weights = list(rules.rounded(amounts, names))
            if end := math.floor(_decimal(until) * steps + Fraction(1, 2)):
                by_end.setdefault(end, weights)
        return Schedule(
            names, rows, list(by_end), list(by_end.values()), batch_size, homogeneous, config.seed
        )

    schedule = lasting(_steps(config, trained, lasting, most, notes))
    if skipped := len(stages) - len(schedule.ends):
        notes.append(
            f"{skipped} of the {len(stages)} sampler.stages would last less than one of the run's "
            f"{schedule.steps} steps and will be skipped."
        )
    schedule.notes = notes + _warnings(schedule, trained)
    return schedule


def _stages(config: Config, sizes: Sizes, notes: list[str]) -> list[tuple[float, list[float]]]:
    """Each stage's end, as a fraction of the run, and its weights."""
    sampler = config.sampler
    stated = {name: config.mixture.sources[name].weight for name in sizes}
    weights = [1.0 if weight is None else weight for weight in stated.values()]
    for name, size in sizes.items():
        if stated[name] != 0 and not size.rows:
            raise UserError(
                f"source '{name}' has no row to train on. Lower mixture.sources.{name}.holdout, or set "
                f"mixture.sources.{name}.weight=0 to only evaluate it."
            )
    measured = {name: getattr(size, sampler.size_by) for name, size in sizes.items() if stated[name] != 0}

    def times_weights(given: Mapping[str, float]) -> list[float]:
        return rules.product([given.get(name, 0.0) for name in sizes], weights)

    if sampler.kind == "proportional":
        return [(1.0, times_weights(measured))]
    if sampler.kind == "temperature":
        shares = rules.temperature(list(measured.values()), sampler.alpha)
        return [(1.0, times_weights(dict(zip(measured, shares, strict=True))))]
    if sampler.kind == "weights" and sampler._target_:
        return [(1.0, times_weights(_own_weights(sampler, measured)))]

    if sampler.size_by != Sampler().size_by:
        notes.append(f"sampler={sampler.kind} ignores sampler.size_by.")
    if sampler.kind == "staged":
        if unnamed := [name for name in measured if not any(name in s.weights for s in sampler.stages)]:
            notes.append(f"No stage names {_listed(unnamed)}, so the run never trains on that data.")
        return [(stage.until, times_weights(stage.weights)) for stage in sampler.stages]
    if sampler.kind == "weights" and len(measured) > 1:
        omitted = [name for name, weight in stated.items() if weight is None]
        if len(omitted) == len(stated):
            notes.append("No source states a weight, so shares follow size: an epoch shows every row once.")
            return [(1.0, [size.rows for size in sizes.values()])]
        if omitted:
            notes.append(f"The weight is 1 where none is stated: {_listed(omitted)}.")
    return [(1.0, weights)]


def _own_weights(sampler: Sampler, sizes: dict[str, int]) -> dict[str, float]:
    assert sampler._target_
    function = load_target(sampler._target_, "sampler._target_")
    try:
        inspect.signature(function).bind(sizes, **sampler.args)
    except TypeError as error:
        raise UserError(
            f"sampler._target_: cannot call {sampler._target_}(sizes, **sampler.args): {error}."
        ) from None
    except ValueError:
        pass  # Some built-in callables have no signature.
    where = f"sampler._target_: {sampler._target_}(...)"
    weights = rules.checked_numbers(function(dict(sizes), **sampler.args), sizes, where)
    if missing := [name for name in sizes if name not in weights]:
        raise UserError(f"{where} gave no weight to {_listed(missing)}. Return 0 to leave a source out.")
    if not any(weights.values()):
        raise UserError(f"{where} gave every source a weight of 0. At least one must be above 0.")
    return weights


def _cap(config: Config, name: str, rows: int) -> int:
    """The most draws that UniMax may make from a source."""
    sampler = config.sampler
    draw = config.train.batch_size if sampler.batching == "homogeneous" else 1
    cap = math.floor(_decimal(sampler.max_epochs) * rows / draw)
    if not cap:
        raise UserError(
            f"sampler.max_epochs={sampler.max_epochs:g} allows no draw from source '{name}': it has {rows} "
            f"rows and a draw takes {draw}. Raise sampler.max_epochs to {math.ceil(draw / rows)}"
            + (", lower train.batch_size or use sampler.batching=mixed." if draw > 1 else ".")
        )
    return cap


def _steps(
    config: Config, trained: dict[str, int], lasting: Callable[[int], Schedule], most: int, notes: list[str]
) -> int:
    """The run's length. `most` is the longest that the sampler can fill."""
    train, sampler = config.train, config.sampler
    if train.steps:
        asked, steps, epochs = f"train.steps={train.steps}", train.steps, math.inf
    elif train.until:
        asked, epochs = f"train.until={train.until}", 1
        enough = any if train.until == "first_exhausted" else all

        def used_up(steps: int) -> bool:
            drawn = lasting(steps).counts(steps)
            return enough(drawn[name] >= rows for name, rows in trained.items())

        steps = 1 + bisect.bisect_left(range(1, most + 1), True, key=used_up)
    else:
        asked, epochs = f"train.epochs={train.epochs:g}", train.epochs
        steps = math.ceil(_decimal(train.epochs) * sum(trained.values()) / train.batch_size)

    if steps <= most:
        return steps
    if sampler.kind != "unimax" or most == MAX_ROWS // train.batch_size:
        raise UserError(f"{asked} makes a run of more than {MAX_ROWS:.1e} rows. Set a smaller train.steps.")
    limit = f"sampler.max_epochs={sampler.max_epochs:g}"
    if most and epochs <= sampler.max_epochs:
        notes.append(f"The run ends at step {most}, the last whole batch that {limit} allows.")
        return most
    shorter = f"set train.steps={most} or less" if most else "lower train.batch_size"
    raise UserError(
        f"{limit} cannot fill {asked}: the sources give at most {most} steps of {train.batch_size} rows. "
        f"Raise sampler.max_epochs, or {shorter}."
    )


def _warnings(schedule: Schedule, trained: dict[str, int]) -> list[str]:
    warnings = []
    drawn = schedule.counts(schedule.steps)
    if undrawn := [name for name in trained if not drawn[name]]:
        warnings.append(
            f"The run is too short to reach a draw from {_listed(undrawn)}. Raise the weight or train longer."
        )
    small = [name for name, rows in trained.items() if drawn[name] and rows < schedule.batch_size]
    if schedule.homogeneous and small:
        warnings.append(
            f"A one-source batch of {schedule.batch_size} rows repeats rows of {_listed(small)}, "
            "as there are fewer."
        )
    return warnings


def _decimal(number: float) -> Fraction:
    """The number as it was typed: 1.1 epochs of 100 rows are 110 rows, not 110.00000000000001."""
    return Fraction(str(number))


def _listed(names: Iterable[str]) -> str:
    quoted = [f"'{name}'" for name in names]
    return ", ".join(quoted[:8]) + (f" and {len(quoted) - 8} more" if len(quoted) > 8 else "")
