"""vLLM beside a training, in each rank's process. It has weights of its own, which follow the model's."""

import copy
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from mixtune import console
from mixtune.errors import UserError
from mixtune.generation import vllm
from mixtune.models import quantize
from mixtune.models.precision import DTYPES


class LiveEngine(vllm.Engine):
    def __init__(self, model: Any, length: int, options: dict[str, Any]) -> None:
        precision = next(name for name, dtype in DTYPES.items() if dtype is model.dtype)
        defaults: dict[str, Any] = {
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "max_model_len": length,
            "logprobs_mode": "processed_logprobs",  # After the temperature.
            "distributed_executor_backend": "external_launcher",  # It joins the ranks' process group.
            "seed": 0,  # That executor asks for one. Each reply has its own.
        }
        if model.device.type == "cuda":
            defaults["gpu_memory_utilization"] = vllm.SHARE_IN_TRAINING
        threads = torch.get_num_threads()
        with tempfile.TemporaryDirectory() as folder:
            config = copy.deepcopy(model.config)
            config.architectures = [type(model).__name__]
            config.save_pretrained(folder)
            if not torch.distributed.is_initialized():  # A lone rank has no group, and vLLM needs one.
                os.environ.setdefault("LOCAL_RANK", "0")
                os.environ.setdefault("GLOO_SOCKET_IFNAME", vllm.LOOPBACK)
                backend = "cpu:gloo,cuda:nccl" if model.device.type == "cuda" else "gloo"
                torch.distributed.init_process_group(
                    backend, store=torch.distributed.HashStore(), rank=0, world_size=1
                )
            try:
                loaded = vllm.load_model(folder, precision, model.device.type, None, **defaults | options)
            except UserError as error:
                raise UserError(
                    str(error).replace("inference.", "objective.").replace(folder, "the model")
                ) from None
        torch.set_num_threads(threads)
        super().__init__(loaded, str, None, console.notice)

    def follow(self, model: Any) -> None:
        self.model.engine.collective_rpc("reload_weights", kwargs={"weights_iterator": _published(model)})
        self.model.engine.reset_prefix_cache()


def _published(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """One at a time, the tensors that a checkpoint of `model` would have, with any LoRA merged in."""
    for name, value in model.named_parameters():
        if ".lora_" in name:
            continue
        holder, _, attribute = name.rpartition(".")
        if isinstance(layer := model.get_submodule(holder), quantize.Linear) and attribute == "packed":
            attribute, value = "weight", layer.weight
        if holder.endswith(".base_layer"):
            holder = holder.removesuffix(".base_layer")
            if attribute == "weight":
                value = value + model.get_submodule(holder).get_delta_weight("default")
        yield from revert_weight_conversion(model, {f"{holder}.{attribute}": value.detach()}).items()
