"""What the live teachers make of this rank's replies. Only their last hidden states are kept.

A distribution over the whole vocabulary is made from those when the loss asks for it, a chunk at a time."""

from collections.abc import Callable
from typing import NamedTuple

import torch

Tensor = torch.Tensor


class Lesson(NamedTuple):
    states: Tensor  # [tokens, the teacher's width]
    logits: Callable[[Tensor], Tensor]


def distributions(logits: Tensor, vocabulary: int) -> Tensor:
    """Over the student's `vocabulary`. Two models of one tokenizer may differ in their spare rows."""
    odds = logits[:, :vocabulary].float().softmax(-1)
    return (
        odds
        if odds.shape[1] == vocabulary
        else torch.nn.functional.pad(odds, (0, vocabulary - odds.shape[1]))
    )


class Lessons:
    """The tokens of all lessons are numbered in order, from 1. A token that has none has 0."""

    def __init__(self) -> None:
        self.lessons: list[Lesson] = []
        self.vocabulary = 0

    def of(self, numbers: Tensor) -> "_Dense":
        return _Dense(self, numbers)


class _Dense:
    def __init__(self, lessons: Lessons, numbers: Tensor) -> None:
        self._lessons, self._numbers = lessons, numbers

    @torch.no_grad()
    def __getitem__(self, rows: slice) -> Tensor:
        numbers, vocabulary = self._numbers[rows] - 1, self._lessons.vocabulary
        odds = torch.zeros(len(numbers), vocabulary, device=numbers.device)
        for states, logits in self._lessons.lessons:
            (own,) = ((numbers >= 0) & (numbers < len(states))).nonzero(as_tuple=True)
            odds[own] = distributions(logits(states[numbers[own]]), vocabulary)
            numbers = numbers - len(states)
        return odds
