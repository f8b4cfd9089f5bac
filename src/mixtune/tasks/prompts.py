"""For a run in which the model answers prompts: check their rewards, and choose how long a reply may be."""

import heapq
import json
from collections.abc import Mapping
from pathlib import Path

from mixtune.config.chosen import Choice, Choices
from mixtune.config.objective import SamplingConfig
from mixtune.config.schema import Config
from mixtune.data import lengths
from mixtune.data.builder.identity import identify_tokenizer
from mixtune.errors import UserError
from mixtune.inference import length
from mixtune.inference.rewards.sources import SourceReward
from mixtune.scoring.labels import as_text


def choose(
    config: Config,
    details: Mapping[str, list[Path]],
    measured: Mapping[str, lengths.Lengths],
    context: int | None,
) -> Choices:
    """`objective.max_new_tokens` and `train.seq_len`, if unset. A row holds a prompt and its reply."""
    assert isinstance(config.objective, SamplingConfig)
    rewarded = [name for name in details if config.mixture.sources[name].is_rewarded]
    rewards = [SourceReward(config, name, details[name]) for name in rewarded]
    prompts, choices = [measured[name] for name in details], Choices()
    prompt = min(lengths.row_length(prompts, None).value, max(each.longest for each in prompts))
    reply, limit = config.objective.max_new_tokens, config.train.seq_len or context
    where = f"train.seq_len={limit}" if config.train.seq_len else f"the {limit} tokens that the model takes"
    if reply is None:
        tokenizer = identify_tokenizer(config.model, config.cache_dir)[0]
        labels = heapq.nlargest(length.LABELS_MEASURED, (x for each in rewards for x in each.labels), key=len)
        texts = [as_text(json.loads(label)).encode(errors="replace").decode() for label in labels]
        longest = max(tokenizer.engine.encode(texts, False)[1].tolist()) if texts else 0
        are_classes = len(rewards) == len(details) and all(each.asks_for_classes for each in rewards)
        reply, reason = length.generous(are_classes, longest, 0, length.may_reason(config.model, tokenizer))
        if limit and (room := max(limit - prompt, limit // 4, 1)) < reply:
            reply, reason = room, f"what the prompts leave of {where}"
        choices["objective.max_new_tokens"] = Choice(reply, reason)
    if limit and reply >= limit:
        raise UserError(f"objective.max_new_tokens={reply} leaves no room for a prompt within {where}.")
    if config.train.seq_len is None:
        choice = Choice(min(prompt + reply, limit or prompt + reply), "a prompt and its reply")
        if others := [each for name, each in measured.items() if name not in details]:
            choice = max(choice, lengths.row_length(others, context))
        choices["train.seq_len"] = choice
    return choices
