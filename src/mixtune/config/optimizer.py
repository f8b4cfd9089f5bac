"""Keys of the optimizer. Its rate and weight decay are under `train`."""

from dataclasses import dataclass
from typing import Any

from mixtune.config.keys import Section, key
from mixtune.errors import UserError


@dataclass
class Optimizer(Section):
    kind: str = key("adamw", "Set by the `optimizer` group.", choices=("adamw", "adamw_8bit", "muon"))
    betas: list[float] = key([0.9, 0.999], "The decay of AdamW's two moments.", minimum=0)
    eps: float = key(1e-8, "Added to AdamW's denominator.", above=0)
    momentum: float = key(0.95, "The decay of Muon's momentum.", minimum=0, used_by=("muon",))
    _target_: str | None = key(None, "Your own optimizer's class, such as `torch.optim.SGD`.")
    args: dict[str, Any] = key({}, "Keyword arguments of `_target_`.")

    def check(self, where: str) -> None:
        if len(self.betas) != 2 or max(self.betas) >= 1:
            raise UserError(f"{where}.betas must be two numbers below 1, such as [0.9,0.95].")
        if self.momentum >= 1:
            raise UserError(f"{where}.momentum must be below 1.")
        if self.args and not self._target_:
            raise UserError(f"{where}.args has no effect without {where}._target_. Remove it.")
        for name in self.args.keys() & {"lr", "weight_decay"}:
            raise UserError(f"{where}.args.{name} is mixtune's to give. Set train.{name}.")
        for name in ("kind", "betas", "eps") if self._target_ else ():
            if getattr(self, name) != getattr(Optimizer(), name):
                instead = "Choose one." if name == "kind" else f"Set {where}.args.{name}."
                given = f"{where}={self.kind}" if name == "kind" else f"{where}.{name}"
                raise UserError(f"{given} has no effect beside {where}._target_. {instead}")
