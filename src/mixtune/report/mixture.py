"""What a run's mixture was over time, and what the pilot of `sampler=adaptive` found."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from mixtune.mixing.samplers.adaptive.findings import LEVEL, Estimate, Finding, Probe, Verdict
from mixtune.mixing.samplers.adaptive.rewards import History

_MAX_LISTED = 5  # Sources in one sentence.
_VERDICTS = {
    Verdict.HELPS: "Sound and related",
    Verdict.SOUND: "Sound but hardly related",
    Verdict.CONTRADICTS: "Against it",
    Verdict.UNFIT: "With too low a fit",
    Verdict.UNDECIDED: "The trial cannot tell about",
    Verdict.UNTRIED: "Not checked",
}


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
    """A few sentences for each target; none for a run without a pilot. Each share is the run's own."""
    pilot = plan.get("pilot", {})
    steering, lines, doubted = pilot.get("steering") or {}, [], []
    for name, target in {} if steering.get("rewards") else pilot.get("targets", {}).items():
        finding, source = Finding.from_dict(target), plan["sources"].get(name)
        sentences = [_repeats(finding, source["epochs"]) if source else "judged by half of the records."]
        if own := _facts(finding.own):
            sentences.append(f"Its own unseen examples have {' and '.join(own)}.")
        if round(finding.unrelated, 2) and not any(x.is_judged_by_transfer for x in finding.sources.values()):
            sentences.append(f"A transfer of {finding.unrelated:+.2f} counts as none.")
        if effects := target.get("effects"):  # Version 1 of the decision.
            named = [f"{other} ({-effect:+.3f})" for other, effect in effects.items()]
            sentences.append(f"Its loss changed in a trial on each of these: {_listed(named)}.")
        lines.append(f"{name}: {' '.join(sentences)}")
        ranked = sorted(
            finding.sources, key=lambda other: (-plan["sources"][other]["weight"], -finding.closeness(other))
        )
        for verdict, words in _VERDICTS.items():
            if named := [_probed(x, finding, plan) for x in ranked if finding.verdict(x) is verdict]:
                lines.append(f"  {words}: {_listed(named)}.")
        doubted.append({other for other in ranked if not finding.worth(other)})
    if any(line.startswith(" ") for line in lines):
        lines.append(
            "After a short training on the target, transfer is the fall of a source's loss, and fit is how "
            f"much better its replies suit their own prompts than others. ± is a {LEVEL:.0%} interval."
        )
    kept = steering.get("kept", {})
    used = [x for x, source in plan["sources"].items() if source["epochs"] and x not in kept]
    if filling := [name for name in used if doubted and all(name in each for each in doubted)]:
        lines.append(f"Too little is known to be sound, so a rule gives rows to {_listed(filling)}.")
    for name, stored in steering.get("rewards", {}).items():
        lines.append(
            f"{name}: {_rewarded(History(**stored))} It has {plan['sources'][name]['weight']:.1%} of the run."
        )
    return lines + [_kept(name, state, plan["sources"][name]["weight"]) for name, state in kept.items()]


def _shown(estimate: Estimate) -> str:
    return f"{estimate.mean:+.2f} ± {estimate.margin:.2f}"


def _facts(probe: Probe) -> list[str]:
    measured = {"transfer": probe.transfer, "fit": None if probe.is_judged_by_transfer else probe.fit}
    return [f"{what} {_shown(estimate)}" for what, estimate in measured.items() if estimate]


def _probed(name: str, finding: Finding, plan: dict[str, Any]) -> str:
    share = f"{plan['sources'][name]['weight']:.1%} of the run"
    return f"{name} ({'; '.join([*_facts(finding.sources[name]), share])})"


def _rewarded(history: History) -> str:
    if not history.groups:
        return "it had no group yet."
    slope, error = history.trend()
    said = f"{history.teaching / history.groups:.0%} of its last groups had unequal rewards"
    if math.isinf(error):
        return f"{said}."
    trend = Estimate(100 * slope, 100 * error * NormalDist().inv_cdf((1 + LEVEL) / 2))
    return f"{said}, and its reward moved by {_shown(trend)} in 100 steps."


def _kept(name: str, state: dict[str, Any], share: float) -> str:
    if not state["change"]:
        return f"{name}: it or the run was too small for a check, and has {share:.1%} of the run."
    change = Estimate(*state["change"])
    result = (
        "It got worse" if change.low > 0 else "It is kept" if change.high <= 0 else "That may be no change"
    )
    changed = f"by step {state['step']} its loss had changed by {_shown(change)}"
    return f"{name}: {changed}. {result}. It has {share:.1%} of the run."


def _listed(named: list[str]) -> str:
    more = f" and {len(named) - _MAX_LISTED} more" if len(named) > _MAX_LISTED else ""
    return ", ".join(named[:_MAX_LISTED]) + more


def _repeats(finding: Finding, epochs: float) -> str:
    if not epochs:
        return "it is not trained on."
    tail = f"The run makes {epochs:.3g} passes over it"
    if finding.passes is None:
        return f"the run is too short to repeat it too often. {tail}."
    tail += f", or {finding.planned:.2g} at that rate." if finding.planned else "."
    if (finding.planned or 0) > 2 * finding.passes:
        tail += " Nothing sound can take their place, so a shorter run may end better."
    limit, curve = f"{finding.passes:.2g} passes at the peak learning rate", finding.curve
    if not curve:
        return (
            f"it or the run is too small for a trial of repeats, so they are taken to pay for {limit}. {tail}"
        )
    if min(loss for _, loss in curve) == curve[-1][1]:
        return f"repeats still paid when the trial ended, and are estimated to pay for {limit}. {tail}"
    return f"repeats stopped paying after about {limit}. {tail}"
