"""The model runs on this machine, in one worker per GPU."""

from dataclasses import dataclass
from typing import Any

from mixtune.config.inference import Inference
from mixtune.config.keys import Affects, key
from mixtune.errors import UserError
from mixtune.inference.targets import no_server

_VLLM_CONFLICTS = {
    "model": "inference.model",
    "revision": "model.revision",
    "dtype": "inference.precision",
    "trust_remote_code": "model.trust_remote_code",
    "tensor_parallel_size": "inference.tensor_parallel",
    "data_parallel_size": "inference.processes",
}


@dataclass
class LocalInference(Inference):
    is_default = True
    is_local = True

    engine: str = key(
        "auto",
        "`auto` is vLLM on a GPU where it is installed and can do the job.",
        choices=("auto", "native", "vllm"),
        affects=Affects.SETUP,
    )
    tensor_parallel: int = key(1, "GPUs over which vLLM spreads one model.", minimum=1, affects=Affects.SPEED)
    vllm: dict[str, Any] = key({}, "Further arguments of `vllm.LLM`.", affects=Affects.SETUP)
    processes: int | None = key(
        None, "Workers; else as many as the GPUs allow.", minimum=1, affects=Affects.SPEED
    )
    batch_tokens: int | None = key(
        None, "Tokens that one worker holds at once; else what fits.", minimum=1, affects=Affects.SPEED
    )

    def check(self, where: str) -> None:
        super().check(where)
        if self.engine == "native" and self.asks_for_vllm:
            raise UserError(f"{where}.tensor_parallel and {where}.vllm are vLLM's. Set {where}.engine=vllm.")
        for name in self.vllm.keys() & _VLLM_CONFLICTS:
            raise UserError(f"{where}.vllm.{name} conflicts with mixtune's own. Set {_VLLM_CONFLICTS[name]}.")

    @property
    def asks_for_vllm(self) -> bool:
        return self.engine == "vllm" or self.tensor_parallel > 1 or bool(self.vllm)

    @classmethod
    def on_ignored(cls, where: str, kind: str, name: str) -> None:
        if name == "extra_body":
            raise no_server(where, "inference=local")
        super().on_ignored(where, kind, name)
