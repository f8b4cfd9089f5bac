"""The load on the experts of a mixture-of-experts model, and the auxiliary loss that evens it out.

The loss is the Switch Transformer's, as transformers computes it, but over the whole step: the number of
experts, times the sum over them of their share of the tokens times their mean probability. The shares have
no gradient. They come from a pass before the step, so no split into ranks and micro-batches changes anything.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from mixtune.launch.world import World
from mixtune.models import experts
from mixtune.objectives.micro_batches import MicroBatch

Tensor = torch.Tensor


class Routing:
    def __init__(self, chosen: int, coefficient: float) -> None:
        self.chosen, self.coefficient = chosen, coefficient  # `chosen` experts take each token.
        self._tally: Tensor | None = None  # [2, layers, experts]: the tokens taken, and their probabilities.
        self._gradients: Tensor | None = None  # [experts], of the step's loss at one token's probabilities.

    @staticmethod
    def of(model: Any, coefficient: float) -> "Routing | None":
        """For a model to which transformers would add this loss. Others' routers follow other rules."""
        has_loss = hasattr(sys.modules[type(model).__module__], "load_balancing_loss_func")
        chosen = experts.per_token(model) if has_loss else None
        return Routing(chosen, coefficient) if chosen else None

    def clear(self) -> None:
        self._tally = None

    def add(self, logits: Sequence[Tensor], batch: MicroBatch) -> Tensor | float:
        """Count a micro-batch, from each router's logits. Returns its part of the loss that `aim` set."""
        # A shared prefix counts for each example that has it, and padding for none.
        length = batch.input_ids.numel()
        start, tokens = batch.cut or (0, length)
        counts = logits[0].new_zeros(max(tokens, start + length), dtype=torch.float32)
        counts.index_add_(0, batch.context, counts.new_full(batch.context.shape, not batch.idle))
        counts, taken, probs = counts[start : start + length], [], []
        with torch.set_grad_enabled(torch.is_grad_enabled() and self._gradients is not None):
            for routed in logits:
                probabilities = routed.reshape(len(counts), -1).softmax(-1, dtype=torch.float32)
                picks = probabilities.detach().topk(self.chosen).indices
                picked = torch.zeros_like(probabilities).scatter_(1, picks, 1.0)
                taken.append((picked * counts[:, None]).sum(0))
                probs.append((probabilities * counts[:, None]).sum(0))
            sums = torch.stack(probs)
        tally = torch.stack([torch.stack(taken), sums.detach()]).double()
        self._tally = tally if self._tally is None else self._tally + tally
        return 0.0 if self._gradients is None else (sums * self._gradients).sum()

    def reduce(self, world: World) -> None:
        """A collective, once every rank has added all of its micro-batches."""
        assert self._tally is not None
        world.sum(self._tally)

    def _shares(self) -> tuple[Tensor, Tensor, Tensor]:
        """[layers, experts] each: the share of the tokens taken, and the mean probability. And the tokens."""
        assert self._tally is not None
        tokens = (self._tally[0, 0].sum() / self.chosen).clamp(min=1)
        return self._tally[0] / tokens, self._tally[1] / tokens, tokens

    def aim(self, scale: float) -> None:
        """After a counting pass, set the next pass to add `scale` times the weighted auxiliary loss."""
        taken, _, tokens = self._shares()
        layers, count = taken.shape
        self._gradients = (scale * self.coefficient * count * taken.mean(0) / (layers * tokens)).float()

    def metrics(self) -> dict[str, float]:
        taken, probs, _ = self._shares()
        count = taken.shape[1]
        values = {
            "router_loss": count * taken.mean(0) @ probs.mean(0),
            "expert_load": taken.max() * count / self.chosen,
            "idle_experts": (taken == 0).double().mean(),
        }
        return dict(zip(values, torch.stack(list(values.values())).tolist(), strict=True))
