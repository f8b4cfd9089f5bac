"""What a run's mixture was over time, and what the pilot of `sampler=adaptive` found."""

from typing import Any

import numpy as np

from mixtune.mixing.samplers.adaptive import steering

_MAX_LISTED = 5  # Sources in one sentence.


def steps_and_shares(plan: dict[str, Any]) -> tuple[list[int], np.ndarray]:
    """The steps that bound the stages, from 0, and the shares by stage and source."""
    shares = [[stage["shares"].get(name, 0) for name in plan["sources"]] for stage in plan["stages"]]
    return [0, *(stage["last_step"] for stage in plan["stages"])], np.array(shares, float)


def passes(plan: dict[str, Any]) -> np.ndarray:
    """The epochs of each source at each of those steps."""
    steps, shares = steps_and_shares(plan)
    drawn = np.vstack([np.zeros(shares.shape[1]), np.cumsum(shares * np.diff(steps)[:, None], 0)])
    epochs = np.array([source["epochs"] for source in plan["sources"].values()])
    return np.divide(drawn * epochs, drawn[-1], out=np.zeros_like(drawn), where=drawn[-1] > 0)


def findings(plan: dict[str, Any]) -> list[str]:
    """A few sentences for each target; none for a run without a pilot."""
    lines, targets = [], plan.get("pilot", {}).get("targets", {})
    for name, target in targets.items():
        sentences = [_repeats(target, plan["sources"][name]["epochs"])]
        ranked = sorted(target["effects"].items(), key=lambda item: -abs(item[1]))
        for verb, sign in (("Helped", 1), ("Hurt", -1)):
            if named := [f"{source} ({-effect:+.3f})" for source, effect in ranked if effect * sign > 0]:
                sentences.append(f"{verb} in a trial, with the change in loss: {_listed(named)}.")
        lines.append(f"{name}: {' '.join(sentences)}")
    parsed = {name: steering.Finding(**target) for name, target in targets.items()}
    if noise := targets and steering.noise(parsed):
        losses = next(iter(targets.values()))["losses"]
        named = [f"{name} ({losses[name]:.1f})" for name in noise]
        lines.append(
            f"Left out, as the loss is far above the targets', like that of noise: {_listed(named)}."
        )
    return lines


def _listed(named: list[str]) -> str:
    more = f" and {len(named) - _MAX_LISTED} more" if len(named) > _MAX_LISTED else ""
    return ", ".join(named[:_MAX_LISTED]) + more


def _repeats(target: dict[str, Any], epochs: float) -> str:
    if not epochs:
        return "it is not trained on."
    tail = f"The run makes {epochs:.3g} passes over it."
    if target["passes"] is None:
        return f"the run is too short to repeat it too often. {tail}"
    limit, curve = f"{target['passes']:.2g} passes at the peak learning rate", target["curve"]
    if not curve:
        return (
            f"it or the run is too small for a trial of repeats, so they are taken to pay for {limit}. {tail}"
        )
    if curve[-1][1] < curve[-2][1]:
        return f"repeats still paid when the trial ended, and are estimated to pay for {limit}. {tail}"
    return f"repeats stopped paying after about {limit}. {tail}"
