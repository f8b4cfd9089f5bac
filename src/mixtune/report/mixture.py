"""What a run's mixture was over time, and what the pilot of `sampler=adaptive` found."""

from typing import Any

import numpy as np

from mixtune.mixing.samplers.adaptive import steering

_NAMED = 5  # Sources in one sentence.


def steps_and_shares(plan: dict[str, Any]) -> tuple[list[int], np.ndarray]:
    """The steps that bound the stages, from 0, and the shares by stage and source."""
    shares = [[stage["shares"].get(name, 0) for name in plan["sources"]] for stage in plan["stages"]]
    return [0, *(stage["last_step"] for stage in plan["stages"])], np.array(shares, float)


def passes(plan: dict[str, Any]) -> np.ndarray:
    """The passes over each source by each of those steps."""
    steps, shares = steps_and_shares(plan)
    drawn = np.vstack([np.zeros(shares.shape[1]), np.cumsum(shares * np.diff(steps)[:, None], 0)])
    epochs = np.array([source["epochs"] for source in plan["sources"].values()])
    return np.divide(drawn * epochs, drawn[-1], out=np.zeros_like(drawn), where=drawn[-1] > 0)


def findings(plan: dict[str, Any]) -> list[str]:
    """A few sentences for each target; none for a run without a pilot."""
    lines, targets = [], plan.get("pilot", {}).get("targets", {})
    for name, found in targets.items():
        said = [_repeats(found, plan["sources"][name]["epochs"])]
        ranked = sorted(found["effects"].items(), key=lambda item: -abs(item[1]))
        for verb, sign in (("Helped", 1), ("Hurt", -1)):
            if named := [f"{source} ({-effect:+.3f})" for source, effect in ranked if effect * sign > 0]:
                said.append(f"{verb} in a trial, with the change in loss: {_listed(named)}.")
        lines.append(f"{name}: {' '.join(said)}")
    if noise := targets and steering.noise(
        {name: steering.Finding(**each) for name, each in targets.items()}
    ):
        losses = next(iter(targets.values()))["losses"]
        named = [f"{name} ({losses[name]:.1f})" for name in noise]
        lines.append(
            f"Left out, as the loss is far above the targets', like that of noise: {_listed(named)}."
        )
    return lines


def _listed(named: list[str]) -> str:
    return ", ".join(named[:_NAMED]) + f" and {len(named) - _NAMED} more" * (len(named) > _NAMED)


def _repeats(found: dict[str, Any], epochs: float) -> str:
    if not epochs:
        return "it is not trained on."
    made = f"The run makes {epochs:.3g} passes over it."
    if found["passes"] is None:
        return f"the run is too short to repeat it too often. {made}"
    limit, curve = f"{found['passes']:.2g} passes at the peak learning rate", found["curve"]
    if not curve:
        return (
            f"it or the run is too small for a trial of repeats, so they are taken to pay for {limit}. {made}"
        )
    if curve[-1][1] < curve[-2][1]:
        return f"repeats still paid when the trial ended, and are estimated to pay for {limit}. {made}"
    return f"repeats stopped paying after about {limit}. {made}"
