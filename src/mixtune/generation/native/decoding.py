"""From logits to the next token, and from tokens to a finished reply."""

import math
import random
from collections.abc import Callable, Sequence

import torch

from mixtune.generation.native.prompts import Prompt, Reply, Settings

Decode = Callable[[list[int]], str]

NOT_FINITE = {"error": "the model's output was not finite. Try inference.precision=fp32 or bf16."}


class Draft:
    """A reply that is being generated. `reply` is set once it is whole."""

    def __init__(self, prompt: Prompt, settings: Settings, decode: Decode | None) -> None:
        self.prompt = prompt
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.reply: Reply | None = None
        # Its own RNG, so that a sample does not depend on the batch that it lands in.
        self.random = random.Random(f"{settings.seed}/{prompt.id}") if settings.temperature else None
        self.matcher = settings.grammar and settings.grammar.start()
        self._settings = settings
        self._decode = decode

    def add(self, token: int, logprob: float = 0.0) -> None:
        if token < 0:
            self.reply = dict(NOT_FINITE)
            return
        if token not in self._settings.stop_ids:
            self.tokens.append(token)
            if self.matcher:
                self.matcher.consume_token(token)
        if token in self._settings.stop_ids or self._has_stop_string():
            self.reply = {"tokens": self.tokens, "finish": "stop"}
        elif len(self.tokens) == self._settings.max_new_tokens:
            self.reply = {"tokens": self.tokens, "finish": "length"}
        if self._settings.logprobs:
            self.logprobs.append(logprob)
            if self.reply:
                stop_token = token if token in self._settings.stop_ids else None
                self.reply |= {"logprobs": self.logprobs, "stop_token": stop_token}

    def _has_stop_string(self) -> bool:
        stops = self._settings.stop
        if not stops or self._decode is None:
            return False
        # The tail is cheap to decode but may start inside a character, so the whole text confirms it.
        tail = self._decode(self.tokens[-max(len(stop.encode()) for stop in stops) - 4 :])
        return any(stop in tail and stop in self._decode(self.tokens) for stop in stops)


def advance(drafts: Sequence[Draft], logits: torch.Tensor, settings: Settings) -> list[int]:
    """Give each unfinished draft its next token, from its row of `logits`. Returns the tokens."""
    unmasked = logits
    if settings.grammar:
        logits = logits.masked_fill(_forbidden(drafts, logits), -torch.inf)
    highest, tokens = logits.max(dim=-1)
    if settings.temperature:
        draws = [draft.random.random() for draft in drafts if draft.random]
        tokens = _sample(logits, torch.tensor(draws, device=logits.device), settings)
    chosen = torch.where(highest.isfinite(), tokens, -1).tolist()
    logprobs = log_likelihoods(unmasked, tokens.tolist()) if settings.logprobs else [0.0] * len(chosen)
    for draft, token, logprob in zip(drafts, chosen, logprobs, strict=True):
        if draft.reply is None:
            draft.add(token, logprob)
    return chosen


def _forbidden(drafts: Sequence[Draft], logits: torch.Tensor) -> torch.Tensor:
    allowed = torch.zeros(logits.shape, dtype=torch.uint8)
    for row, draft in zip(allowed, drafts, strict=True):
        # A model may have more rows than its tokenizer has tokens, or fewer.
        bias = torch.frombuffer(bytearray(draft.matcher.compute_logit_bias()), dtype=torch.uint8)[: len(row)]
        row[: len(bias)] = bias
    return allowed.to(logits.device) == 0


def _sample(logits: torch.Tensor, draws: torch.Tensor, settings: Settings) -> torch.Tensor:
    logits = logits.float()
    probabilities = ((logits - logits.amax(dim=-1, keepdim=True)) / settings.temperature).softmax(dim=-1)
    if settings.top_p < 1:
        ranked, order = probabilities.sort(dim=-1, descending=True)
        ranked = ranked.masked_fill(ranked.cumsum(dim=-1) - ranked >= settings.top_p, 0.0)
        probabilities = torch.zeros_like(probabilities).scatter_(-1, order, ranked)
    cumulative = probabilities.cumsum(dim=-1)
    # A point above 0 and at most the total never falls on a token of probability 0.
    points = (1 - draws).clamp(min=1e-9)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points)[:, 0].clamp(max=logits.shape[-1] - 1)


def log_likelihoods(logits: torch.Tensor, tokens: list[int]) -> list[float]:
    """Of each token, under its row of `logits`."""
    index = torch.tensor(tokens, device=logits.device)[:, None]
    return logits.float().log_softmax(dim=-1).gather(-1, index)[:, 0].tolist()


def scored(totals: list[float]) -> Reply:
    return {"log_likelihoods": totals} if all(map(math.isfinite, totals)) else dict(NOT_FINITE)
