"""The stock Trainer and TRL on one device, timed on the model and examples that mixtune was given."""

import time
from pathlib import Path
from typing import Any

import torch
import transformers

from gpucheck import stock
from gpucheck.shapes import Example


class _Clock(transformers.TrainerCallback):
    """Notes the time and the real tokens so far at the end of each step."""

    def __init__(self, trainer: Any) -> None:
        self.marks: list[tuple[float, int]] = []
        self._tokens: Any = 0
        training_step = trainer.training_step

        def counted(model: Any, inputs: dict[str, Any], *arguments: Any, **options: Any) -> Any:
            mask = inputs.get("attention_mask")
            self._tokens = self._tokens + (inputs["input_ids"].numel() if mask is None else mask.sum())
            return training_step(model, inputs, *arguments, **options)

        trainer.training_step = counted
        trainer.add_callback(self)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.marks.append((time.perf_counter(), int(self._tokens)))


def measure(
    peer: str,
    architecture: dict[str, Any],
    examples: list[Example],
    device: str,
    precision: str,
    lora: bool,
    warm_up: int,
    **settings: Any,
) -> dict[str, Any]:
    """`settings` are TrainingArguments. As in mixtune, trained weights are fp32 and frozen ones 16-bit."""
    model = stock.random_model(architecture, device, stock.DTYPES[precision if lora else "fp32"])
    model.config.use_cache = False
    model, words = stock.with_lora(model) if lora else model, stock.tokenizer(architecture["vocab_size"])
    settings |= {"output_dir": "peer", "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    settings |= {"bf16": precision == "bf16", "fp16": precision == "fp16", "use_cpu": device == "cpu"}
    # Batches of like lengths need little padding. Packing would need the flash-attn package.
    settings["train_sampling_strategy"] = "group_by_length"
    if peer == "trl":
        import datasets
        import trl

        arguments = trl.SFTConfig(max_length=None, **settings)
        data = datasets.Dataset.from_list(examples)
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=words)
    else:
        collator = transformers.DataCollatorForSeq2Seq(words, pad_to_multiple_of=8)
        arguments = transformers.TrainingArguments(**settings)
        trainer = transformers.Trainer(model, arguments, collator, examples)
    clock = _Clock(trainer)
    trainer.train()
    (start, before), (end, tokens) = clock.marks[warm_up - 1], clock.marks[-1]
    return {"tokens_per_second": (tokens - before) / (end - start), "peak_memory_gb": _peak(device) / 2**30}


def _peak(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
