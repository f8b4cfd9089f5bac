"""Shares follow the weights that the sources state, or those that the user's own function gives."""

import inspect

from mixtune.config.sampler import Sampler
from mixtune.errors import UserError
from mixtune.imports import load_target
from mixtune.mixing import shares
from mixtune.mixing.samplers import Sources, Stage, listed, note_unused_size


def stages(sampler: Sampler, sources: Sources, notes: list[str]) -> list[Stage]:
    if sampler._target_:
        return [Stage(sources.times_weights(_own_weights(sampler, sources.measured(sampler.size_by))))]
    note_unused_size(sampler, notes)
    omitted = [name for name, weight in sources.stated.items() if weight is None]
    if omitted and len(sources.trained) > 1:
        if len(omitted) == len(sources.stated):
            notes.append("No source states a weight, so shares follow size: an epoch shows every row once.")
            return [Stage([size.rows for size in sources.sizes.values()])]
        notes.append(f"The weight is 1 where none is stated: {listed(omitted)}.")
    return [Stage(sources.weights)]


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
    weights = shares.checked_numbers(function(dict(sizes), **sampler.args), sizes, where)
    if missing := [name for name in sizes if name not in weights]:
        raise UserError(f"{where} gave no weight to {listed(missing)}. Return 0 to leave a source out.")
    if not any(weights.values()):
        raise UserError(f"{where} gave every source a weight of 0. At least one must be above 0.")
    return weights
