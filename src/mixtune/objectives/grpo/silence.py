"""Notice sources whose groups all have equal rewards, and a run that has no other."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from mixtune.objectives.transforms import TransformFailed

# Groups in a row that teach nothing, after which a source is named, a run that never learnt fails, and one
# that did ends. A source of which 2% teach has a chance of 8% to reach the second, and of 0.003% the third.
_NAMED, _HOPELESS, _SPENT = 32, 128, 512


class Silence:
    def __init__(self, trained: Collection[str], rewarded: Collection[str], longest: int) -> None:
        self._longest = longest
        self._has_others = not all(name in rewarded for name in trained)
        self._in_a_row = {name: 0 for name in trained if name in rewarded}
        self._causes: dict[str, str] = {}
        self._taught: list[str] = []

    def add(
        self, teaching: Mapping[str, list[bool]], measure: Callable[[str], dict[str, float]], is_last: bool
    ) -> list[str]:
        """Count a step's groups, and return notices. If it raises, nothing was counted."""
        counts, causes = dict(self._in_a_row), dict(self._causes)
        taught = sorted({*self._taught, *(name for name, groups in teaching.items() if any(groups))})
        for name, groups in teaching.items():
            counts[name] = 0 if any(groups) else counts[name] + len(groups)
            if counts[name]:
                causes[name] = self._cause(name, counts[name], measure(name))
        if not (taught or self._has_others) and (is_last or min(counts.values()) >= _HOPELESS):
            raise TransformFailed(
                "no source teaches anything, as GRPO learns only from replies whose rewards differ. "
                + " ".join(causes.values())
            )
        notices = [
            causes[name]
            for name, count in counts.items()
            if self._in_a_row[name] < _NAMED <= count or (is_last and count and name not in taught)
        ]
        self._in_a_row, self._causes, self._taught = counts, causes, taught
        return notices

    def _cause(self, name: str, groups: int, measures: dict[str, float]) -> str:
        if "reward" not in measures:
            why = "its reward gives None for every reply. Check that function"
        else:
            why = f"all replies to a prompt get the same reward, {measures['reward']:.3g} on average. "
            if measures["cut_off"] > 0.5:
                why += (
                    f"{measures['cut_off']:.0%} of them are cut off at objective.max_new_tokens="
                    f"{self._longest}; raise that, or ask for shorter replies"
                )
            else:
                why += (
                    "Unless the task is learnt, check the reward, raise objective.temperature, or first "
                    "train on some right replies"
                )
        return f"Source '{name}' has yielded nothing in its last {groups:,} group(s): {why}."

    def why_spent(self) -> str | None:
        if self._has_others or min(self._in_a_row.values()) < _SPENT:
            return None
        return "no source teaches any more. " + " ".join(self._causes.values()).removesuffix(".")

    def state_dict(self) -> dict[str, Any]:
        return {"in_a_row": self._in_a_row, "causes": self._causes, "taught": self._taught}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._in_a_row, self._causes, self._taught = state["in_a_row"], state["causes"], state["taught"]
