"""The settings of a training that the user left unset. docs/benchmarks/defaults.md has the evidence.

They follow from the data, the model, the objective and the adapter, and never from the hardware. Nor do they
follow from the sampler's shares, so that a sweep of mixtures compares nothing else.
"""

import math
from collections.abc import Callable, Mapping

from mixtune.config import chosen
from mixtune.config.chosen import Choice, Choices
from mixtune.config.schema import Config
from mixtune.config.sources import Records, Source
from mixtune.data.prepared import PreparedSource
from mixtune.mixing.plan import epoch_limit, make_schedule
from mixtune.mixing.schedule import Schedule

Sources = Mapping[str, PreparedSource]

_MAX_TOKENS = 2**17  # In a step.
_ENOUGH_STEPS = 80
_MAX_EPOCHS = 8
_MIN_PROMPTS, _MAX_PROMPTS = 4, 128
# A base rate is that of a model of this width, in a step of this many examples.
_WIDTH, _EXAMPLES = 768, 8
_RANDOM_INIT_LR = 1e-4
_LORA_FACTOR = 8
_MAX_LR = 3e-3


def choose(config: Config, sources: Sources, width: int | None) -> tuple[Config, Choices, Schedule]:
    """`config` with every key of `train` set, the choices that did that, and the run's schedule.

    `train.seq_len` is chosen before, in `data/lengths.py`. `width` is the model's hidden size."""
    choices: Choices = {}
    trained = [sources[name] for name in config.mixture.trained]
    rows = max(1, sum(source.rows for source in trained))
    # Each row of a long text counts as an example.
    examples = max(rows, sum(max(source.examples, source.rows) for source in trained))

    def settle(name: str, rule: Callable[[], Choice]) -> None:
        nonlocal config
        if getattr(config.train, name) is None:
            choices[f"train.{name}"] = rule()
            config = chosen.applied(config, choices)

    chooses_length = not (config.train.epochs or config.train.steps or config.train.until)
    settle("batch_size", lambda: _batch_size(config, rows, examples))
    if chooses_length:
        settle("epochs", lambda: _epochs(config, sources, rows, examples))
    schedule = make_schedule(config.sampler, config.mixture, config.train, config.seed, sources)
    settle("lr", lambda: _learning_rate(config, width, schedule.batch_size * examples / rows))
    settle("select", lambda: _select(config, sources, chooses_length))
    settle("eval_every", lambda: _eval_every(config, schedule.steps, sources))
    settle("checkpoint_every", lambda: _checkpoint_every(config, schedule.steps))
    return config, choices, schedule


def _batch_size(config: Config, rows: int, examples: int) -> Choice:
    """Small batches learn most from few examples, and large ones keep many devices busy."""
    wanted, reason = math.sqrt(examples) / 2 * rows / examples, f"for {examples:,} examples"
    epochs = config.train.epochs
    if epochs and not config.train.steps and epochs * rows < wanted * _ENOUGH_STEPS / 2:
        wanted, reason = epochs * rows / _ENOUGH_STEPS * 2, "so that the run has enough steps"
    size = max(1, min(round(wanted), _MAX_TOKENS // config.train.seq_len))
    if (group := config.objective.replies_per_row) > 1:  # A step on fewer prompts follows their quirks.
        size = max(min(_MIN_PROMPTS, rows), min(round(wanted / math.sqrt(group)), _MAX_PROMPTS))
        reason = f"each with {group} replies, {reason}"
    size = 1 << round(math.log2(size)) if size > 8 else size  # These divide among devices.
    return Choice(size, f"about {size * examples / rows:,.0f} examples a step, {reason}")


def _epochs(config: Config, sources: Sources, rows: int, examples: int) -> Choice:
    epochs = 3 if examples <= 10_000 else 2 if examples <= 50_000 else 1
    epochs, reason = min(epochs, config.objective.most_epochs or epochs), f"for {examples:,} examples"
    if (needed := min(_MAX_EPOCHS, math.ceil(_ENOUGH_STEPS * config.train.batch_size / rows))) > epochs:
        epochs, reason = needed, "as fewer would make too few steps"
    if (limit := epoch_limit(config.sampler, config.mixture, sources)) < epochs:
        return Choice(limit, "all that max_epochs allows")
    return Choice(epochs, reason)


def _learning_rate(config: Config, width: int | None, examples: float) -> Choice:
    """It falls with the model's width, and rises with the batch size, as the gradient has less noise."""
    objective, adapter, is_new = config.objective.kind, config.adapter, config.model.init == "random"
    rate = _RANDOM_INIT_LR if is_new else config.objective.base_rate
    rate *= min(2.0, max(0.7, (examples / _EXAMPLES) ** 0.25))
    narrowness, how = _WIDTH / (width or 2048), "from random weights" if is_new else "in full"
    if adapter.kind == "lora":
        # What counts is alpha; the rank cancels out, unless rsLoRA scales by its root.
        scale = adapter.alpha / 32 * (math.sqrt(adapter.rank) if adapter.rslora else 1)
        rate, how = rate * _LORA_FACTOR * math.sqrt(narrowness / scale), "with LoRA"
    else:
        rate *= narrowness * (_LORA_FACTOR if is_new else 1)
    rate = max(config.train.min_lr, float(f"{min(rate, _MAX_LR):.2g}"))
    model = f"a model of width {width:,}" if width else "a model of unknown width"
    suits = "; it suits AdamW, and may not suit optimizer._target_" if config.optimizer._target_ else ""
    return Choice(rate, f"for objective={objective} {how}, on {model}{suits}")


def _select(config: Config, sources: Sources, chooses_length: bool) -> Choice:
    train = config.train
    if not chooses_length:
        return Choice("last", "the run's length is yours")
    if config.aims_at_scores and not train.score_every:
        return Choice("last", "no other step is scored")
    if train.select_by.startswith("eval/"):
        if train.eval_every == 0:
            return Choice("last", "no other step is evaluated")
        if not any(len(source.holdout) for source in sources.values()):
            return Choice("last", "nothing is held out to choose by")
        if any(is_scored(source, config.inference.data) for source in config.mixture.sources.values()):
            return Choice("last", "the held-out records are also scored, so they must not choose the step")
    return Choice("best", f"by {train.select_by}, so that too long a run does no harm")


def is_scored(source: Source, data: Records) -> bool:
    """Whether the records on which `source` is evaluated are those of `data`."""
    if source.eval_path:
        return source.eval_path == data.path
    same_place = data.location is not None and source.location == data.location
    same_place = same_place and source.config == data.config
    if source.eval_split:
        return same_place and source.eval_split == data.split
    return same_place and source.weight == 0 and (source.split, source.filter) == (data.split, data.filter)


def _eval_every(config: Config, steps: int, sources: Sources) -> Choice:
    """With few held-out examples, evaluate less often: the lowest of many noisy losses is mostly luck."""
    held_out = sum(source.holdout_examples for source in sources.values())
    times = min(10, max(3, held_out // 16)) if config.train.select == "best" and held_out else 10
    every = min(500, max(5, math.ceil(steps / times)))
    return Choice(every, f"{math.ceil(steps / every):,} evaluation(s) in {steps:,} step(s)")


def _checkpoint_every(config: Config, steps: int) -> Choice:
    minutes = config.train.checkpoint_minutes
    reason = f"steps, or every {minutes:g} minutes" if minutes else "steps"
    return Choice(min(500, max(100, steps // 400 * 100)), reason)


def of_sources(config: Config, sources: Sources) -> Choices:
    """What preparing chose, for the plan. These keys stay unset in the config."""
    choices = {}
    for name, source in config.mixture.sources.items():
        key, prepared = f"mixture.sources.{name}", sources[name]
        if source.shuffle is None and (source.max_examples or source.max_tokens):
            if prepared.is_sample:
                choices[f"{key}.shuffle"] = Choice(True, "a random sample, in case the data is sorted")
            else:
                choices[f"{key}.shuffle"] = Choice(False, "the first examples, as a stream may be endless")
        if source.holdout is None and not (source.eval_path or source.eval_split):
            total = prepared.holdout_examples + (0 if prepared.evaluates_all else prepared.examples)
            choices[f"{key}.holdout"] = Choice(prepared.holdout_examples, f"of {total:,} examples")
    return choices
