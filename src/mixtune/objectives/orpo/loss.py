import torch
import torch.nn.functional as F

from mixtune.objectives.orpo import OrpoConfig
from mixtune.objectives.preference import PreferenceObjective, Replies


class OrpoObjective(PreferenceObjective):
    @staticmethod
    def loss(replies: Replies, settings: OrpoConfig) -> tuple[torch.Tensor, torch.Tensor]:
        means = (replies.logprobs / replies.tokens).clamp(max=-1e-12).view(-1, 2).T  # Certainty has no odds.
        chosen_odds, rejected_odds = means - torch.log(-torch.expm1(means))
        losses = -means[0] - settings.beta * F.logsigmoid(chosen_odds - rejected_odds)
        return losses, settings.beta * (means[0] - means[1])


create = OrpoObjective
