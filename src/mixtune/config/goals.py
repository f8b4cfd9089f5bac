"""Which end of a metric is best."""

import re

from mixtune.errors import UserError

_GOALS = {
    "min": r"(\w+_)?(loss|perplexity|error_rate|wer|cer|ter|mae|mse|rmse|memory_gb)"
    r"|errors?|unreadable|cut_off|bits_per_byte",
    "max": r"(\w+_)?(accuracy(_low|_high)?|f1)|acc(_.*)?|exact_match.*|pass_at_\d+|chrf|bleu|rouge\w+|judge"
    r"|reward_margin|tokens_per_second|mfu|mcc",
}


def known_goal(metric: str) -> str | None:
    """`min` or `max`, from the part of the name that is not a source's, a task's or an inference's."""
    first, *rest = metric.removeprefix("eval/").split("/")
    per_source = ("loss", "accuracy", "reward_accuracy", "reward_margin")
    of_sources = metric.startswith("eval/") or first in per_source
    name = first if of_sources or not rest else rest[-1]
    return next((goal for goal, form in _GOALS.items() if re.fullmatch(form, name, re.IGNORECASE)), None)


def require_goal(metric: str, goal: str | None, key: str) -> None:
    if not (goal or known_goal(metric)):
        raise UserError(
            f"mixtune cannot tell whether a high or a low '{metric}' is best. Set {key}=max or min."
        )
