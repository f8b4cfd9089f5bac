import torch
import torch.nn.functional as F

from mixtune.objectives.dpo import DpoConfig
from mixtune.objectives.preference import PreferenceObjective, Replies
from mixtune.objectives.reference import Reference
from mixtune.objectives.transforms import Origin, Transform


class DpoObjective(PreferenceObjective):
    def transforms(self, origin: Origin) -> list[Transform]:
        return [Reference(origin)]

    @staticmethod
    def loss(replies: Replies, settings: DpoConfig) -> tuple[torch.Tensor, torch.Tensor]:
        chosen, rejected = replies.logprobs.view(-1, 2).T
        margins = settings.beta * (chosen - rejected - replies.columns["reference"][::2])
        return -F.logsigmoid(margins), margins


create = DpoObjective
