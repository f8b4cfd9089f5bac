"""Run contenders side by side, alternating, so that a noisy machine treats them alike."""

import statistics
from collections.abc import Callable
from pathlib import Path

from mixtune import console

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def compare(
    title: str, contenders: dict[str, Callable[[], float]], unit: str, repeats: int = 3
) -> dict[str, float]:
    """Call each contender `repeats` times, in turn; print and return the medians of what they measured."""
    measured: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, contender in contenders.items():
            measured[name].append(contender())
    return report(title, measured, unit)


def report(title: str, measured: dict[str, list[float]], unit: str) -> dict[str, float]:
    medians = {name: statistics.median(values) for name, values in measured.items()}
    console.say(f"\n{title}")
    console.table(
        ["", f"median {unit}", "lowest", "highest", "runs"],
        [
            [name, *(f"{value:.4g}" for value in (medians[name], min(values), max(values))), len(values)]
            for name, values in measured.items()
        ],
    )
    return medians
