"""The user's own scoring function."""

import contextlib
import inspect
import math
import re
from collections.abc import Mapping
from typing import Any

from mixtune.errors import UserError
from mixtune.imports import load_target
from mixtune.scoring.labels import Label
from mixtune.scoring.reader import Reader
from mixtune.scoring.scorer import Metric, Output, Record
from mixtune.scoring.scorers.own import OwnConfig

_KEY = "inference.scoring._target_"
_METRIC_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_ -]{0,79}")
_TAKEN = re.compile(r"(majority_)?accuracy(_low|_high)?|macro_f1|unreadable|cut_off|records|errors")


def create(config: OwnConfig, reader: Reader) -> Metric:
    return OwnFunction(config._target_, config.args) if config._target_ else Metric()


class OwnFunction(Metric):
    def __init__(self, target: str, arguments: Mapping[str, Any]) -> None:
        self._function, self._arguments = load_target(target, _KEY), arguments
        with contextlib.suppress(ValueError):  # Some built-in callables have no signature.
            later = list(inspect.signature(self._function).parameters)[2:]
            self.needs_fields = "record" in later and "record" not in arguments

    def score(self, output: Output, record: Record, label: Label | None) -> dict[str, float]:
        if output.text is None:
            return {}
        where = f"{_KEY}, on id {record.id!r},"
        try:
            fields = {"record": dict(record.fields)} if self.needs_fields else {}
            value = self._function(output.text, record.label, **fields, **self._arguments)
            given = value if isinstance(value, Mapping) else {"score": value}
            scores = {name: float(number) for name, number in given.items()}
        except Exception as error:
            raise UserError(
                f"{where} failed or gave no number: {error!r}. Fix it and run again; the outputs are kept."
            ) from None
        for name, number in scores.items():
            if not (isinstance(name, str) and _METRIC_NAME.fullmatch(name)) or _TAKEN.fullmatch(name):
                raise UserError(
                    f"{where} gave a score named {name!r}, which is taken or not plain. Rename it."
                )
            if not math.isfinite(number):
                raise UserError(f"{where} gave {name} = {number}. Return a finite number.")
        return scores
