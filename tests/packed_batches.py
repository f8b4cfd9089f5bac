"""Made-up batches, and an objective's gradients on them beside stock transformers'."""

import numpy as np
import pytest
import torch
from training_runs import pieces_of, stock_loss

from mixtune.launch.world import World
from mixtune.mixing.batches import Batch
from mixtune.objectives.causal.loss import CausalObjective as Objective
from mixtune.objectives.micro_batches import Splitter


def make_batch(rows, seed=0):
    """`rows` lists each row's piece lengths. Some pieces get no supervised token, and many begin alike."""
    draw = np.random.default_rng(seed)
    lengths = np.array([length for row in rows for length in row])
    supervised = np.concatenate([np.arange(length) > draw.integers(length) for length in lengths])
    openings = draw.integers(3, 300, (2, 1000))
    pieces = [draw.integers(3, 300, length) for length in lengths]
    for piece in pieces:
        alike = min(len(piece), draw.choice([0, 9, 14, 1000]))
        piece[:alike] = openings[draw.integers(2), :alike]
    return Batch(
        ids=np.concatenate(pieces),
        supervised=supervised,
        lengths=lengths,
        pieces_per_row=np.array([len(row) for row in rows]),
        sources=draw.integers(3, size=len(rows)),
    )


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_matches_stock(model, stock, paths):
    batch = make_batch([[10], [100, 2, 17], [30, 30, 30, 9, 1], [120]])
    objective = Objective(model, paths, torch.float32).train()
    total = 0
    micro_batches = Splitter(World(), paths.packed, 256, None).split(batch)
    assert any(any(each.prefix_lengths) for each in micro_batches) == paths.packed
    for each in micro_batches:
        loss, _ = objective(each, 1 / batch.supervised.sum())
        loss.backward()
        total += loss.item()
    expected = stock_loss(stock.train(), pieces_of(batch))
    expected.backward()
    assert total == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(gradients(model), gradients(stock), atol=1e-4, rtol=1e-3)


class Plain:
    """The least of a backend, so that gradients stay where they can be read."""

    world = World()

    def __init__(self, objective):
        self.objective = self.module = objective

    def accumulate(self, batch, weight, last):
        loss, terms = self.objective(batch, weight)
        loss.backward()
        return terms

    @torch.no_grad()
    def evaluate(self, batch, last):
        return self.objective(batch)[1]
