"""The output head and cross-entropy in one operation, a few positions at a time.

Logits for every position would be the largest tensor of a step. Here each chunk's gradients are taken
while its logits exist, so they are neither kept nor recomputed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mixtune.models.compiler import Compiler, run
from mixtune.models.products import has_wide_output

Tensor = torch.Tensor

_LOSS_SCALE = 2.0**10  # Keeps small probabilities within fp16's range.
_KEPT_ON_CPU = 3  # A GPU has less memory to spare, and recomputes them quickly.


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its head's output: `cap * tanh(scale * x / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    @staticmethod
    def of(architecture: Any) -> "LogitRule":
        text = architecture.get_text_config()
        scale = (getattr(text, "logit_scale", None) or 1.0) / (getattr(text, "logits_scaling", None) or 1.0)
        return LogitRule(scale, getattr(text, "final_logit_softcapping", None))

    def apply(self, logits: Tensor) -> Tensor:
        """In place."""
        if self.scale != 1:
            logits.mul_(self.scale)
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits


class Goal(NamedTuple):
    """What the loss asks of each position. All are [positions, _].

    The distribution to match is `weights` on the `targets`, plus `dense`. The loss is the cross-entropy to
    it, less the entropy of `dense`."""

    targets: Tensor
    weights: Tensor | None = None  # Else there is one target.
    temperatures: Tensor | None = None
    dense: Any = None  # Over the whole vocabulary. It need only give a tensor for a slice of the positions.

    @staticmethod
    def of(targets: "Tensor | Goal") -> "Goal":
        return targets if isinstance(targets, Goal) else Goal(targets[:, None])

    def at(self, rows: slice) -> "Goal":
        return Goal._make(None if column is None else column[rows] for column in self)

    def log_probabilities(self, scores: Tensor) -> Tensor:
        return (scores if self.temperatures is None else scores / self.temperatures).log_softmax(-1)

    def losses(self, log_probabilities: Tensor) -> Tensor:
        picked = log_probabilities.gather(1, self.targets)
        losses = -(picked[:, 0] if self.weights is None else (picked * self.weights).sum(1))
        if self.dense is None:
            return losses
        return losses + (self.dense * (self.dense.clamp(min=1e-30).log() - log_probabilities)).sum(1)


@dataclass(frozen=True)
class ChunkedHead:
    """A model's output `layer` and its loss, with matrix products in `dtype`."""

    layer: Any
    rule: LogitRule
    dtype: torch.dtype
    compiler: Compiler | None = None

    def summed_loss(
        self, hidden: Tensor, targets: Tensor | Goal, upstream: float, added: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The summed loss, and each position's. `added` is a bias that the model keeps outside its head.

        `upstream` approximates the gradient that the sum will get. Applying it early keeps fp16 in range.
        """
        with torch.autocast(hidden.device.type, enabled=False):
            expected = upstream if torch.is_grad_enabled() else None
            bias = plain_layer(self.layer).bias
            if added is not None:
                bias = added if bias is None else bias + added
            return _HeadLoss.apply(hidden, self.layer.weight, bias, Goal.of(targets), self, expected)

    def position_losses(self, hidden: Tensor, targets: Tensor | Goal) -> Tensor:
        """Each position's loss, for objectives that give each a gradient of its own."""
        with torch.autocast(hidden.device.type, enabled=False):
            bias, trains = plain_layer(self.layer).bias, torch.is_grad_enabled()
            return _PositionLosses.apply(hidden, self.layer.weight, bias, Goal.of(targets), self, trains)

    def scorer(self) -> Callable[[Tensor], Tensor]:
        """From hidden states to fp32 logits, by the weights that the layer has now."""
        matrix, bias = self.layer.weight.detach().to(self.dtype), plain_layer(self.layer).bias

        def logits(hidden: Tensor) -> Tensor:
            scores = (hidden.to(self.dtype) @ matrix.T).float()
            return self.rule.apply(scores if bias is None else scores.add_(bias))

        return logits

    def logit_gradients(
        self, logits: Tensor, bias: Tensor | None, goal: Goal, factor: Tensor | None, losses: Tensor
    ) -> Tensor:
        """Fill `losses`, and return the gradient of the logits, which may overwrite them."""
        if self.compiler or logits.is_cuda:
            losses[:], grads = run(self.compiler, _cross_entropy, logits, bias, self.rule, factor, *goal)
            return grads
        # On a CPU, few enough rows to stay in cache through the formula's passes.
        chunk = max(1, 2**19 // logits.shape[1])
        for start in range(0, len(logits), chunk):
            rows = slice(start, start + chunk)
            losses[rows], grads = _cross_entropy(logits[rows], bias, self.rule, factor, *goal.at(rows))
            if grads is not None:
                logits[rows] = grads
        return logits


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        goal: Goal,
        head: ChunkedHead,
        upstream: float | None,
    ) -> tuple[Tensor, Tensor]:
        wanted = [upstream is not None and needed for needed in ctx.needs_input_grad[:3]]
        inputs, matrix = hidden.to(head.dtype), weight.to(head.dtype)
        losses = torch.empty(len(hidden), dtype=torch.float32, device=hidden.device)
        gradients = [
            torch.zeros_like(tensor, dtype=torch.float32) if wants and tensor is not None else None
            for tensor, wants in zip((hidden, weight, bias), wanted, strict=True)
        ]
        # A tensor, since it changes with every step and a number would be compiled in.
        factor = None if upstream is None else losses.new_full((), upstream * head.rule.scale)
        for rows in _chunks(hidden, weight):
            grads = head.logit_gradients(inputs[rows] @ matrix.T, bias, goal.at(rows), factor, losses[rows])
            if gradients[0] is not None:
                gradients[0][rows] = grads @ matrix
            if gradients[1] is not None:
                _add_product(gradients[1], grads.T, inputs[rows])
            if gradients[2] is not None:
                gradients[2] += grads.sum(0, dtype=torch.float32)
        ctx.gradients, ctx.upstream = gradients, upstream
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        correction = upstream / ctx.upstream
        # It is usually 1, but checking that on a GPU would force a synchronisation.
        if type(correction) is not Tensor or not correction.is_cpu or correction != 1:
            gradients = [None if grad is None else grad.mul_(correction) for grad in gradients]
        return *gradients, None, None, None


class _PositionLosses(torch.autograd.Function):
    """Per-token losses. The backward pass recomputes the logits, unless their gradients were saved."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        goal: Goal,
        head: ChunkedHead,
        trains: bool,
    ) -> Tensor:
        inputs, matrix = hidden.to(head.dtype), weight.to(head.dtype)
        losses = torch.empty(len(hidden), dtype=torch.float32, device=hidden.device)
        factor = losses.new_full((), _LOSS_SCALE * head.rule.scale)
        ctx.kept = {}
        for index, rows in enumerate(_chunks(hidden, weight)):
            keeps = trains and index < _KEPT_ON_CPU and not hidden.is_cuda
            scale = factor if keeps else None
            grads = head.logit_gradients(inputs[rows] @ matrix.T, bias, goal.at(rows), scale, losses[rows])
            if keeps:
                ctx.kept[index] = grads
            del grads
        ctx.save_for_backward(inputs, weight, bias, factor)
        ctx.head, ctx.goal = head, goal
        return losses

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, bias, factor = ctx.saved_tensors
        matrix, scales = weight.to(inputs.dtype), grad_output[:, None] / _LOSS_SCALE
        grad_hidden, grad_weight, grad_bias = (
            torch.zeros_like(tensor, dtype=torch.float32) if wants else None
            for tensor, wants in zip((inputs, weight, bias), ctx.needs_input_grad, strict=False)
        )
        for index, rows in enumerate(_chunks(inputs, weight)):
            if (grads := ctx.kept.pop(index, None)) is None:
                unused = torch.empty_like(grad_output[rows])
                goal = ctx.goal.at(rows)
                grads = ctx.head.logit_gradients(inputs[rows] @ matrix.T, bias, goal, factor, unused)
            if grad_hidden is not None:
                grad_hidden[rows] = (grads @ matrix) * scales[rows]
            if grad_weight is not None:
                _add_product(grad_weight, grads.T, (inputs[rows] * scales[rows]).to(grads.dtype))
            if grad_bias is not None:
                grad_bias += scales[rows, 0].to(grads.dtype) @ grads
        return grad_hidden, grad_weight, grad_bias, None, None, None


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    size = max(1, (2**27 if hidden.is_cuda else 2**24) // len(weight))
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, without a second tensor as large as the head."""
    if left.dtype is total.dtype:
        total.addmm_(left, right)
        return
    if has_wide_output(total.device, left.dtype):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)  # cuBLAS adds in fp32.
        return
    rows = 2**26 // total.shape[1] if total.is_cuda else 2048
    for part, lefts in zip(total.split(rows), left.split(rows), strict=True):
        part += lefts @ right


def _cross_entropy(
    logits: Tensor, bias: Tensor | None, rule: LogitRule, factor: Tensor | None, *columns: Any
) -> tuple[Tensor, Tensor | None]:
    """Each row's loss and, times `factor`, its gradient at the scaled logits. `columns` are a `Goal`'s."""
    goal = targets, weights, temperatures, dense = Goal(*columns)
    scores = logits.to(torch.float32, copy=bias is not None or rule.scale != 1 or bool(rule.cap))
    scores = rule.apply(scores if bias is None else scores.add_(bias))
    log_probabilities = goal.log_probabilities(scores)
    losses = goal.losses(log_probabilities)
    if factor is None:
        return losses, None
    grads = log_probabilities.exp_()
    if weights is not None:
        grads.scatter_add_(1, targets, -weights)
    elif torch.compiler.is_compiling():  # A comparison fuses with its neighbours, and a scatter does not.
        grads = grads - (torch.arange(scores.shape[1], device=scores.device) == targets).float()
    else:
        grads.scatter_add_(1, targets, scores.new_full(targets.shape, -1))
    if dense is not None:
        grads.sub_(dense)
    if rule.cap:
        grads.mul_(1 - (scores / rule.cap).square())
    return losses, grads.mul_(factor if temperatures is None else factor / temperatures).to(logits.dtype)


def plain_layer(head: Any) -> Any:
    """The layer under peft's trainable rows, if `head` has any. `head.weight` includes those rows."""
    return head.original_module if hasattr(head, "token_adapter") else head
