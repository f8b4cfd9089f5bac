"""One epoch under TRL or the stock Trainer. The benchmark that runs it reads its last line."""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset

from mixtune.training.device import peak_memory


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.steps.append(time.perf_counter() - self.start)


def main(
    trainer: str, model: str, data: str, precision: str, output: str, attention: str = "sdpa", **settings: Any
) -> None:
    records, clock = json.loads(Path(data).read_bytes()), Clock()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    kinds = {"masked": transformers.AutoModelForMaskedLM, "seq2seq": transformers.AutoModelForSeq2SeqLM}
    kind = kinds.get(trainer, transformers.AutoModelForCausalLM)
    network = kind.from_pretrained(model, dtype=torch.float32, attn_implementation=attention)
    settings |= {"output_dir": output, "num_train_epochs": 1, "save_strategy": "no", "report_to": "none"}
    settings |= {
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "use_cpu": not torch.cuda.is_available(),
    }
    if trainer == "trl":
        import trl

        arguments = trl.SFTConfig(max_length=512, **settings)
        loop = trl.SFTTrainer(
            network, arguments, train_dataset=Dataset.from_list(records), processing_class=tokenizer
        )
    elif trainer == "dpo":
        import trl

        class Timed(trl.DPOTrainer):
            def _precompute_ref_logps(self, *arguments: Any) -> Any:
                clock.on_step_begin()
                dataset = super()._precompute_ref_logps(*arguments)
                clock.on_step_end()
                return dataset

        arguments, dataset = trl.DPOConfig(max_length=512, **settings), Dataset.from_list(records)
        loop = Timed(network, args=arguments, train_dataset=dataset, processing_class=tokenizer)
    elif trainer == "gkd":
        from trl.experimental.gkd import GKDConfig, GKDTrainer

        teacher = kind.from_pretrained(
            settings.pop("teacher"), dtype="bfloat16" if settings["bf16"] else "float32"
        )
        # On fixed text, by the forward KL, as mixtune.
        arguments = GKDConfig(
            lmbda=0.0, beta=0.0, temperature=1.0, max_length=512, gradient_checkpointing=False, **settings
        )
        loop = GKDTrainer(
            network, teacher, arguments, train_dataset=Dataset.from_list(records), processing_class=tokenizer
        )
    elif trainer in kinds:
        if trainer == "masked":
            rows = tokenizer([each["text"] for each in records])
            collator = transformers.DataCollatorForLanguageModeling(tokenizer)
        else:
            prompts, replies = ([each[name] for each in records] for name in ("prompt", "completion"))
            rows, collator = (
                tokenizer(prompts, text_target=replies),
                transformers.DataCollatorForSeq2Seq(tokenizer, network),
            )
        loop = transformers.Trainer(
            network, transformers.TrainingArguments(**settings), collator, Dataset.from_dict(dict(rows))
        )
    else:
        tokenizer.pad_token = tokenizer.eos_token
        padded = tokenizer(records, padding="max_length", max_length=256, truncation=True)
        dataset = Dataset.from_dict({**padded, "labels": padded["input_ids"]})
        loop = transformers.Trainer(
            network, transformers.TrainingArguments(**settings), train_dataset=dataset
        )
    loop.add_callback(clock)
    loop.train()
    peak = peak_memory(network.device) / 2**30
    network.save_pretrained(output)
    times = {"seconds": sum(clock.steps), "median_step": statistics.median(clock.steps)}
    print("\n" + json.dumps(times | {"peak_gb": peak, "steps": loop.state.global_step}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
