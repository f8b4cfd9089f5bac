"""Shares follow the weights that the sources state, or those that the user's own function gives."""

import inspect
from dataclasses import dataclass
from typing import Any

from mixtune.config.keys import key
from mixtune.config.sampler import Sampler
from mixtune.config.sources import Mixture
from mixtune.errors import UserError
from mixtune.imports import load_target
from mixtune.mixing.samplers import Shares, Sources, listed, size_key, staged
from mixtune.mixing.shares import checked_numbers


@dataclass
class Weights(Sampler):
    is_default = True

    size_by: str = size_key()
    _target_: str | None = key(None, "Your own function from sizes to weights.")
    args: dict[str, Any] = key({}, "Keyword arguments of `_target_`.")

    def check(self, where: str) -> None:
        if self.args and not self._target_:
            raise UserError(f"{where}.args is set, but {where}._target_, which would receive them, is not.")

    @property
    def runs_own_code(self) -> bool:
        return bool(self._target_)

    def for_mixture(self, mixture: Mixture, notes: list[str]) -> Sampler:
        if mixture.stages and not self._target_:
            return staged.Staged(batching=self.batching, stages=mixture.stages)
        return super().for_mixture(mixture, notes)

    def shares(self, sources: Sources, notes: list[str]) -> list[Shares]:
        if self._target_:
            return [Shares(sources.times_weights(_custom_weights(self, sources.measured(self.size_by))))]
        if self.size_by != Weights().size_by:
            notes.append("sampler=weights ignores sampler.size_by.")
        omitted = [name for name, weight in sources.stated.items() if weight is None]
        if omitted and len(sources.trained) > 1:
            if len(omitted) == len(sources.stated):
                notes.append(
                    "No source states a weight, so shares follow size: an epoch shows every row once."
                )
                return [Shares([size.rows for size in sources.sizes.values()])]
            notes.append(f"The weight is 1 where none is stated: {listed(omitted)}.")
        return [Shares(sources.weights)]


def _custom_weights(sampler: Weights, sizes: dict[str, int]) -> dict[str, float]:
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
    weights = checked_numbers(function(dict(sizes), **sampler.args), sizes, where)
    if missing := [name for name in sizes if name not in weights]:
        raise UserError(f"{where} gave no weight to {listed(missing)}. Return 0 to leave a source out.")
    if not any(weights.values()):
        raise UserError(f"{where} gave every source a weight of 0. At least one must be above 0.")
    return weights
