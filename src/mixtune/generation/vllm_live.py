"""vLLM beside a training, in each rank's process. It has weights of its own, which follow the model's."""

import copy
import os
import statistics
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from mixtune import console
from mixtune.errors import UserError
from mixtune.generation import vllm
from mixtune.generation.native.decoding import log_likelihoods
from mixtune.generation.native.prompts import Prompt, Settings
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
        self._is_verified = False

    def follow(self, model: Any) -> None:
        self.model.engine.collective_rpc("reload_weights", kwargs={"weights_iterator": _published(model)})
        if model.config.get_text_config().tie_word_embeddings:
            self.model.engine.apply_model(_refresh_head)
        self.model.engine.reset_prefix_cache()
        if not self._is_verified:
            self._verify(model)
            self._is_verified = True

    @torch.no_grad()
    def _verify(self, model: Any) -> None:
        """With wrong weights no reply would earn a reward, and so none would be compared in an update."""
        prompt = Prompt(0, [5, 6, 7])
        (reply,) = (
            x for done in self.run([prompt], Settings(4, temperature=1.0, logprobs=True)) for _, x in done
        )
        ids = torch.tensor([prompt.tokens + reply["tokens"]], device=model.device)
        own = log_likelihoods(model(ids, use_cache=False).logits[0, 2:-1], reply["tokens"])
        if (
            not (gap := statistics.fmean(abs(a - b) for a, b in zip(own, reply["logprobs"], strict=True)))
            < 0.5
        ):
            raise UserError(
                f"vLLM does not take this model's weights: its log-probabilities are {gap:.2f} a token away. "
                "Set objective.engine=native."
            )


def _refresh_head(own: Any) -> None:
    """On a CPU the head has a packed copy of the embedding, which reloading leaves as it was."""
    for module in own.modules():
        if type(module).__name__ == "ParallelLMHead":
            module.quant_method.process_weights_after_loading(module)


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
