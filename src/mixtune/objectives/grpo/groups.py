"""Sample a group of replies to each prompt, reward them, and replace the groups that teach nothing."""

import dataclasses
import functools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mixtune.mixing.batches import Batch, gather, join
from mixtune.mixing.order import Order
from mixtune.objectives import replies
from mixtune.objectives.grpo import OF_REPLIES, GrpoConfig
from mixtune.objectives.grpo.silence import Silence
from mixtune.objectives.replies import Asked
from mixtune.objectives.transforms import Generate, Origin, Policy, Reply, Transform
from mixtune.scoring.groups import Graded, Group

_EVALUATED = 64  # A source with fewer held-out prompts gets several replies to each.


class Tried(NamedTuple):
    prompt: Asked
    replies: list[Reply]
    graded: Graded

    @property
    def scored(self) -> list[int]:
        return [at for at, reward in enumerate(self.graded.rewards) if reward is not None]

    @property
    def rewards(self) -> np.ndarray:
        return np.array([reward for reward in self.graded.rewards if reward is not None], np.float64)

    @property
    def teaches(self) -> bool:
        """Rewards that differ only by the rounding of a sum are equal."""
        rewards = self.rewards
        return len(rewards) > 1 and np.ptp(rewards) > 1e-9 * np.abs(rewards).max()

    @property
    def advantages(self) -> np.ndarray:
        """Of the `scored` replies."""
        rewards = self.rewards
        return (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4) if self.teaches else rewards * 0


def measured(groups: Sequence[Tried]) -> dict[str, float]:
    """`OF_REPLIES`."""
    rewards = np.concatenate([group.rewards for group in groups])
    of_replies = replies.measured([reply for group in groups for reply in group.replies])
    return ({"reward": float(rewards.mean())} if len(rewards) else {}) | of_replies


def with_usual_columns(batch: Batch, weight: float = 1.0) -> Batch:
    """For supervised pieces, the columns that the loss reads."""
    zeros = np.zeros(len(batch.ids), np.float32)
    per_token = {"sampled": zeros, "advantage": zeros, "reference": zeros, "is_reply": zeros > 0}
    per_token |= {"temperature": zeros + 1, "scale": zeros + 1}
    per_piece = {"weight": np.full(len(batch.lengths), weight)}
    return dataclasses.replace(batch, per_piece=per_piece, per_token=per_token)


class Groups(Transform):
    """In a step, a prompt's row becomes its group's replies. In an evaluation it gets their measures."""

    state_name = "rewards"

    def __init__(self, settings: GrpoConfig, seed: int, origin: Origin) -> None:
        self._settings, self._origin, self._names = settings, origin, list(origin.sources)
        self._sources = list(origin.sources.values())
        # Replacements have an order of their own, so that the schedule stays a function of the step.
        sizes = [source.rows for source in self._sources]
        self._order = Order([f"{name}/refills" for name in self._names], sizes, seed)
        self._silence = Silence(origin.trained, origin.rewarded, settings.max_new_tokens)
        self._tried: dict[str, list[Tried]] = {}
        self._seconds: dict[str, float] = {}
        self._done = 0  # Steps.

    def __call__(self, batch: Batch, policy: Policy) -> Batch:
        rows = replies.prompt_rows(batch)
        if not batch.step:
            return self._evaluated(batch, rows, policy)
        self._seconds = dict.fromkeys(("sampling_seconds", "reward_seconds"), 0.0)
        tried = self._filled(batch, rows, policy)
        by_source = {at: [x for x in tried if x.prompt.source == at] for at in range(len(self._names))}
        self._tried = {self._names[at]: groups for at, groups in by_source.items() if groups}
        seen = {name: [x.teaches for x in groups] for name, groups in self._tried.items()}
        is_last = batch.step == self._origin.steps
        for notice in self._silence.add(seen, lambda name: measured(self._tried[name]), is_last):
            policy.world.notice(notice)
        self._done = batch.step
        return self._trained(batch, rows, [group for group in tried if group.teaches])

    def _filled(self, batch: Batch, rows: np.ndarray, policy: Policy) -> list[Tried]:
        """Every group that was sampled. At most one for each row teaches."""
        settings, tried, prompts = self._settings, list[Tried](), batch.select(rows)
        if not len(rows):
            return tried
        assert self._origin.generating
        with self._origin.generating() as generate:
            for attempt in range(1 + settings.refills):
                if attempt:
                    sources = batch.sources[rows]
                    draws = ((batch.step - 1) * len(batch) + rows) * settings.refills + attempt - 1
                    prompts = gather(
                        [x.train for x in self._sources], sources, self._order.rows(sources, draws)
                    )
                names = [f"{batch.step}/{row}/{attempt}" for row in rows]
                asked = replies.asked(prompts, names, [settings.group_size] * len(rows))
                work = functools.partial(self._try, generate, batch.step)
                tried += (groups := replies.shared_out(policy.world, asked, work, batch.step))
                if not len(rows := rows[[not group.teaches for group in groups]]):
                    break
        return tried

    def _try(self, generate: Generate, step: int, prompts: Sequence[Asked]) -> list[Tried]:
        assert self._origin.rewarder
        started, written = time.perf_counter(), replies.sample(generate, prompts)
        groups = [
            Group(self._names[x.source], x.details, [y.tokens for y in group], [y.cut_off for y in group])
            for x, group in zip(prompts, written, strict=True)
        ]
        sampled, graded = time.perf_counter(), self._origin.rewarder(groups, self._done)
        if step:
            self._seconds["sampling_seconds"] += sampled - started
            self._seconds["reward_seconds"] += time.perf_counter() - sampled
        return [Tried(*values) for values in zip(prompts, written, graded, strict=True)]

    def _trained(self, batch: Batch, rows: np.ndarray, groups: list[Tried]) -> Batch:
        """Each source of prompts has its share of the loss, however long its replies and few its groups."""
        settings = self._settings
        own = replies.as_batch(
            [x.prompt for x in groups], [[x.replies[at] for at in x.scored] for x in groups]
        )
        shares = np.bincount(batch.sources[rows], minlength=len(self._names)) / len(batch)
        tokens = np.bincount(own.piece_sources, own.sum_by_piece(own.supervised), len(self._names))
        advantages = np.concatenate([np.zeros(0), *(group.advantages for group in groups)])
        columns = own.per_token | {
            "advantage": np.repeat(advantages, own.lengths).astype(np.float32),
            "temperature": np.full(len(own.ids), settings.temperature, np.float32),
            "is_reply": np.ones(len(own.ids), bool),
        }
        own = with_usual_columns(own).with_columns(weight=(shares / tokens.clip(1))[own.piece_sources])
        own.per_token |= columns
        if self._origin.initial_logprobs and settings.kl and groups:
            own.per_token["reference"] = self._origin.initial_logprobs(own)
        plain = batch.select(np.setdiff1d(np.arange(len(batch)), rows))
        weight = settings.supervised_weight * len(plain) / len(batch) / max(1, int(plain.supervised.sum()))
        both = dataclasses.replace(join([own, with_usual_columns(plain, weight)]), step=batch.step)
        weights = both.per_piece["weight"]
        both.per_token["scale"] = np.repeat(weights / weights.max(initial=0), both.lengths).astype(np.float32)
        return both

    def _evaluated(self, batch: Batch, rows: np.ndarray, policy: Policy) -> Batch:
        columns = {name: np.full(len(batch.lengths), np.nan) for name in OF_REPLIES}
        if len(rows):
            assert self._origin.generating
            prompts = batch.select(rows)
            names = replies.held_out_names(prompts)
            sizes = [_EVALUATED // (len(self._sources[at].holdout) or _EVALUATED) for at in prompts.sources]
            asked = replies.asked(prompts, names, np.clip(sizes, 1, self._settings.group_size).tolist())
            with self._origin.generating() as generate:
                groups = replies.shared_out(policy.world, asked, functools.partial(self._try, generate, 0), 0)
            for piece, group in zip(np.flatnonzero(np.isin(batch.piece_rows, rows)), groups, strict=True):
                for name, value in measured([group]).items():
                    columns[name][piece] = value
        return with_usual_columns(batch).with_columns(**columns)

    def metrics(self) -> dict[str, float]:
        """Over all that was sampled, also what was replaced."""
        metrics = dict(self._seconds)
        for name, groups in self._tried.items():
            values = measured(groups) | {"equal_groups": sum(not x.teaches for x in groups) / len(groups)}
            values["groups"] = len(groups)
            if unscored := sum(reward is None for x in groups for reward in x.graded.rewards):
                values["unscored"] = unscored / sum(len(x.replies) for x in groups)
            metrics |= {f"{measure}/{name}": value for measure, value in values.items()}
            for part in dict.fromkeys(part for group in groups for part in group.graded.parts):
                if given := [value for group in groups for value in group.graded.parts.get(part, ())]:
                    metrics[f"reward_part/{name}/{part}"] = sum(given) / len(given)
        return metrics

    def replies(self) -> list[dict[str, Any]]:
        """One group of each source: the first that teaches, if any does."""
        lines = []
        for name, groups in self._tried.items():
            group = max(groups, key=lambda group: group.teaches)
            advantages = dict(zip(group.scored, group.advantages.tolist(), strict=True))
            for at, line in enumerate(group.graded.lines):
                scores = {"reward": group.graded.rewards[at], "advantage": advantages.get(at)}
                lines.append({"source": name, **line, **scores, "cut_off": group.replies[at].cut_off})
        return lines

    def why_spent(self) -> str | None:
        return self._silence.why_spent()

    def state_dict(self) -> dict[str, Any]:
        return self._silence.state_dict() | {"done": self._done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._silence.load_state_dict(state)
        self._done = state["done"]
