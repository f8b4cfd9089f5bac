"""From logits to the next token, and from tokens to a finished reply."""

import math
import random
from collections.abc import Callable, Sequence

import torch

from mixtune.generation.native.prompts import Prompt, Reply, Settings

Decode = Callable[[list[int]], str]

_BLOCK = 256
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
            if self.prompt.watch:
                self.prompt.watch(self.tokens)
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
    if settings.grammar:
        logits = logits.masked_fill(_forbidden(drafts, logits), -torch.inf)
    if settings.temperature:
        tokens, scores = _sample(logits, [draft.random for draft in drafts if draft.random], settings)
        logprobs = scores.tolist()
    else:
        scores, tokens = logits.max(dim=-1)
        logprobs = log_likelihoods(logits, tokens.tolist()) if settings.logprobs else [0.0] * len(tokens)
    chosen = torch.where(scores.isfinite(), tokens, -1).tolist()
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


def _sample(
    logits: torch.Tensor, randoms: list[random.Random], settings: Settings
) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens, and their log-probabilities in the distribution that they were drawn from."""
    rows, vocabulary = logits.shape
    blocks = torch.zeros(rows, -(-vocabulary // _BLOCK), _BLOCK, device=logits.device)
    odds = blocks.view(rows, -1)[:, :vocabulary].copy_(logits)
    odds.sub_(odds.amax(-1, keepdim=True))
    odds = (odds if settings.temperature == 1 else odds.div_(settings.temperature)).exp_()
    if settings.top_p < 1:
        ranked, order = odds.sort(dim=-1, descending=True)
        is_out = ranked.cumsum(dim=-1) - ranked >= settings.top_p * ranked.sum(-1, keepdim=True)
        odds.scatter_(-1, order, ranked.masked_fill_(is_out, 0.0))
    # The Gumbel-max trick, whose choice rounding rarely changes; a running sum's often does. It picks a block
    # and then a token in it, which takes far fewer random numbers than one for each token.
    bits = bytearray().join(each.randbytes(4 * (blocks.shape[1] + _BLOCK)) for each in randoms)
    drawn = torch.frombuffer(bits, dtype=torch.int32).view(rows, -1).to(logits.device)
    noise = drawn.double().add_(2**31 + 0.5).div_(2**32).log_().neg_()
    masses = blocks.sum(-1)
    block = (masses / noise[:, _BLOCK:]).argmax(-1)
    inside = blocks[torch.arange(rows, device=logits.device), block]
    place = (inside / noise[:, :_BLOCK]).argmax(-1)
    return block * _BLOCK + place, (inside.gather(1, place[:, None])[:, 0] / masses.sum(-1)).log()


def log_likelihoods(logits: torch.Tensor, tokens: list[int]) -> list[float]:
    """Of each token, under its row of `logits`."""
    index = torch.tensor(tokens, device=logits.device)[:, None]
    return logits.float().log_softmax(dim=-1).gather(-1, index)[:, 0].tolist()


def scored(totals: list[float]) -> Reply:
    return {"log_likelihoods": totals} if all(map(math.isfinite, totals)) else dict(NOT_FINITE)
