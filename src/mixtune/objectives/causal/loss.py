from dataclasses import dataclass

import torch

from mixtune.errors import UserError
from mixtune.launch.world import World
from mixtune.mixing.batches import Batch
from mixtune.objectives.causal.routing import Routing
from mixtune.objectives.decoder import DecoderObjective, teacher_offsets, token_losses
from mixtune.objectives.micro_batches import MicroBatch
from mixtune.objectives.transforms import Origin, Policy, Transform


@dataclass
class ExpertLoad(Transform):
    """A pass before the step counts each expert's tokens, on which the routers' loss depends."""

    routing: Routing

    def __call__(self, batch: Batch, policy: Policy) -> Batch:
        if batch.step:
            policy.evaluate(batch, f"step {batch.step}")
            self.routing.aim(float(batch.supervised.sum()))  # `forward` divides by this again.
        return batch


class CausalObjective(DecoderObjective):
    def adapt_model(self) -> None:
        super().adapt_model()
        coefficient = self.settings.router_loss
        self.routing = Routing.of(self.model, coefficient)
        if coefficient and not self.routing:
            raise UserError(
                f"objective.router_loss: {type(self.model).__name__} has no router that transformers gives "
                "such a loss. Set it to 0."
            )
        default = getattr(self.model.config.get_text_config(), "router_aux_loss_coef", None)
        if self.routing and default and not coefficient:
            self.notes.append(
                f"the router's auxiliary loss is off. The model's own is objective.router_loss={default:g}."
            )

    def transforms(self, origin: Origin) -> list[Transform]:
        return [ExpertLoad(self.routing)] if self.routing and self.routing.coefficient else []

    def begin_pass(self) -> None:
        if self.routing:
            self.routing.clear()

    def end_pass(self, world: World) -> None:
        if self.routing:
            self.routing.reduce(world)

    def metrics(self) -> dict[str, float]:
        return self.routing.metrics() if self.routing else {}

    def summed_loss(self, batch: MicroBatch, upstream: float) -> tuple[torch.Tensor, torch.Tensor]:
        batch, joined = self.own_part(batch)
        with self.autocast(batch):
            states, outputs = self.states(batch, **{"output_router_logits": True} if self.routing else {})
            if self.paths.chunked_head:
                total, losses = self.model.get_output_embeddings()(states, self.goal(batch), upstream)
            else:
                losses = token_losses(states, self.goal(batch))
                total = losses.sum()
        losses = joined(losses.detach() + teacher_offsets(batch))
        if self.routing:
            total = total + self.routing.add(outputs.router_logits, batch)
        return total, (-losses if batch.wants_logprobs else losses)


create = CausalObjective
