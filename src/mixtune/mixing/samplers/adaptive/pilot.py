"""The pilot of `sampler=adaptive`: a trial for each target, which is undone afterwards.

The other sources are only evaluated on a trial's result, so one trial serves any number of them. Every rank
makes the same calls and gets the same numbers.
"""

import dataclasses
import math

from mixtune.config.objective import Format
from mixtune.mixing.calibration import Brief, Calibration, Trainer
from mixtune.mixing.samplers import as_typed
from mixtune.mixing.samplers.adaptive import aim, allocation
from mixtune.mixing.samplers.adaptive.findings import Finding, Probe
from mixtune.mixing.samplers.adaptive.likeness import likeness, prompt_tokens
from mixtune.mixing.samplers.adaptive.probes import Meter
from mixtune.mixing.samplers.adaptive.steering import KEEPING, Steering
from mixtune.mixing.samplers.adaptive.trial import Trial

_BUDGET = 0.29  # Of the rows that the run trains on.
_COMPARED = 256  # Rows, for the likeness.
_SAFE_EPOCHS = 1.5  # So few need no trial.

steering = Steering


def check(brief: Brief) -> None:
    for name in aim.targets(brief):
        aim.pool(brief, name)


def calibrate(trainer: Trainer, brief: Brief) -> Calibration:
    schedule, meter = brief.schedule, Meter(trainer, brief)
    trained = {name: brief.sources[name].rows for name in allocation.shares(schedule.shares)}
    targets = {name: aim.pool(brief, name) for name in aim.targets(brief)}
    others = {name: aim.pool(brief, name) for name in trained if name not in targets}
    findings = {name: Finding() for name in targets}
    tokens = {
        name: prompt_tokens(pool.rows(0, _COMPARED)) for name, pool in (targets | others).items() if others
    }
    for name, finding in findings.items():
        finding.sources = {other: Probe(likeness(tokens[name], tokens[other])) for other in others}
    stages, rows = (
        [(schedule.steps, allocation.shares(schedule.shares))],
        schedule.steps * schedule.batch_size,
    )
    if brief.form is not Format.PROMPTS:  # In a few steps, sampled rewards show only noise.
        total = rows * allocation.mean_rate(brief.train, schedule.steps)
        budget = rows * (_BUDGET - KEEPING * bool(brief.sampler.keep))
        # From the smallest up, as what a small target cannot use goes to the larger ones.
        left, waiting = total, sorted(targets, key=lambda name: trained.get(name, 0))
        with trainer.restoring() as restore:
            for done, name in enumerate(waiting):
                part = left / sum(x in trained or x == name for x in waiting[done:])
                repeated = [x for x in waiting[done:] if part > _SAFE_EPOCHS * trained.get(x, part)]
                if name in (tried := waiting[done:] if others else repeated):
                    restore()
                    trial = Trial(
                        meter, targets[name], others, name in repeated, (budget - meter.spent) / len(tried)
                    )
                    trial.run(findings[name], not brief.scored or brief.scored.has_replies)
                left -= (
                    min((findings[name].passes or math.inf) * trained[name], part) if name in trained else 0
                )
        amounts = allocation.allocate(findings, trained, total, aim.is_by_score(brief), _limits(brief))
        stages = allocation.stages(amounts, findings, schedule.steps)
        for name in findings.keys() & trained.keys():
            findings[name].planned = amounts.get(name, 0) * total / trained[name]
    found = {name: dataclasses.asdict(finding) for name, finding in findings.items()}
    return Calibration(stages, meter.spent / rows, found)


def _limits(brief: Brief) -> dict[str, float]:
    """The most share that a source's `max_epochs` allows, in whole draws."""
    schedule, limits = brief.schedule, {}
    draw = schedule.batch_size if schedule.homogeneous else 1
    for name, source in brief.mixture.trained.items():
        if source.max_epochs:
            rows = as_typed(source.max_epochs) * brief.sources[name].rows // draw * draw
            limits[name] = rows / (schedule.steps * schedule.batch_size)
    return limits
