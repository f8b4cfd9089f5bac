"""Write model/, and adapter/ under LoRA, as stock transformers and peft load them."""

import contextlib
import shutil
from typing import Any

import torch
from transformers import GenerationConfig

from mixtune import files
from mixtune.config.schema import Config
from mixtune.data.tokenizer import Tokenizer
from mixtune.errors import JobFailed
from mixtune.tracking.folder import RunFolder
from mixtune.training import model as models


def export(
    config: Config,
    folder: RunFolder,
    tokenizer: Tokenizer,
    trained: dict[str, torch.Tensor],
    buffers: dict[str, torch.Tensor],
) -> None:
    """`trained` holds every trainable tensor, whole and in fp32."""
    is_lora = config.adapter.kind == "lora"
    model = models.build(config, tokenizer.vocab_size, hollow=not is_lora)
    wrapper = models.add_adapter(model, config.adapter, config.seed) if is_lora else None
    wanted = {name: value for name, value in model.named_parameters() if value.requires_grad}
    if odd := wanted.keys() ^ trained.keys():
        raise JobFailed(
            f"cannot export {', '.join(sorted(odd))}: the model's config and its weights disagree. "
            "If it says tie_word_embeddings but has a head of its own, correct that in its config.json."
        )
    for name, parameter in wanted.items():
        parameter.data = trained[name]
    for name, buffer in model.named_buffers():
        buffer.data = buffers[name]
    model.generation_config = _generation_config(config, model, tokenizer)
    for leftover in folder.path.glob(".*.partial"):
        shutil.rmtree(leftover, ignore_errors=True)
    if wrapper is not None:
        with files.atomic(folder.adapter) as scratch:
            wrapper.save_pretrained(scratch, save_embedding_layers=False)
            (scratch / "README.md").unlink(missing_ok=True)  # An empty model card.
            tokenizer.save(scratch)
        model = wrapper.merge_and_unload()
    # Last, because model/ is the sign that training is finished.
    with files.atomic(folder.model) as scratch:
        model.save_pretrained(scratch)
        tokenizer.save(scratch)


def _generation_config(config: Config, model: Any, tokenizer: Tokenizer) -> Any:
    generation = model.generation_config
    with contextlib.suppress(OSError):  # Many models have none.
        generation = GenerationConfig.from_pretrained(config.model.name, revision=config.model.revision)
    # So that `generate` stops where training taught the model to.
    stops = sorted(tokenizer.stop_ids)
    generation.eos_token_id = stops[0] if len(stops) == 1 else stops
    generation._from_model_config = False
    return generation
