"""GRPO under TRL. The benchmark that runs it reads its last line."""

import json
import statistics
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset
from training_peer import Clock

from mixtune.config.scoring import Scoring
from mixtune.scoring.reader import Reader
from mixtune.training.device import peak_memory


def _read(files: dict[str, str]) -> list[dict[str, Any]]:
    lines = (
        (task, json.loads(x)) for task, file in files.items() for x in Path(file).read_text().splitlines()
    )
    return [x | {"task": task, "prompt": [{"role": "user", "content": x["prompt"]}]} for task, x in lines]


def main(
    model: str,
    data: dict[str, str],
    precision: str,
    output: str,
    attention: str = "sdpa",
    weights: str = "float32",
    held_out: dict[str, str] | None = None,
    **settings: Any,
) -> None:
    records, clock, curve = _read(data), Clock(), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    network = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=weights, attn_implementation=attention
    )
    counts = {task: Counter(x.get("answer") for x in records if x["task"] == task) for task in held_out or ()}
    readers = {task: Reader(Scoring(), labels.items()) for task, labels in counts.items()}

    def is_right(record: dict[str, Any], ids: list[int]) -> float:
        """By mixtune's reader, so that both have one reward."""
        reader, text = readers[record["task"]], tokenizer.decode(ids, skip_special_tokens=True)
        verdict = reader(text, reader.label(record["answer"]), record["prompt"][0]["content"])
        return float(tokenizer.eos_token_id in ids and verdict.correct)

    def reward(prompts: Any, completions: Any, completion_ids: Any, **columns: Any) -> list[float]:
        if not readers:
            return [reply[0]["content"].count("e") for reply in completions]
        rows = zip(prompts, columns["task"], columns["answer"], completion_ids, strict=True)
        return [is_right({"prompt": p, "task": t, "answer": a}, ids) for p, t, a, ids in rows]

    class Evaluating(transformers.TrainerCallback):
        def on_step_end(self, arguments: Any, state: Any, *_: Any, **__: Any) -> None:
            if state.global_step % (state.max_steps // 4) == 0:
                rewards = [self._reward(_read({task: file})) for task, file in (held_out or {}).items()]
                curve.append([state.global_step, sum(clock.steps), *rewards])

        @torch.no_grad()
        def _reward(self, tested: list[dict[str, Any]]) -> float:
            """One sample for each prompt, at temperature 1, as in mixtune's evaluation."""
            from mixtune.generation.native.core import Engine
            from mixtune.generation.native.prompts import Prompt, Settings

            copy = transformers.AutoModelForCausalLM.from_config(network.config, dtype=torch.float32).eval()
            copy.load_state_dict(network.state_dict())
            ids = tokenizer.apply_chat_template([x["prompt"] for x in tested], add_generation_prompt=True)
            asked = [Prompt(at, tokens) for at, tokens in enumerate(ids["input_ids"])]
            sampling = Settings(settings["max_completion_length"], [tokenizer.eos_token_id], temperature=1.0)
            return statistics.fmean(
                is_right(
                    tested[x.id], reply["tokens"] + [tokenizer.eos_token_id] * (reply["finish"] == "stop")
                )
                for finished in Engine(copy).run(asked, sampling)
                for x, reply in finished
            )

    settings |= {
        "output_dir": output,
        "save_strategy": "no",
        "report_to": "none",
        "gradient_checkpointing": False,
    }
    settings |= {
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "use_cpu": not torch.cuda.is_available(),
    }
    callbacks = [clock, Evaluating()] if held_out else [clock]
    arguments, dataset = trl.GRPOConfig(**settings), Dataset.from_list(records)
    loop = trl.GRPOTrainer(
        network, reward, arguments, dataset, processing_class=tokenizer, callbacks=callbacks
    )
    loop.train()
    length = next(
        line["completions/mean_length"]
        for line in loop.state.log_history
        if "completions/mean_length" in line
    )
    result = {"median_step": statistics.median(clock.steps), "length": length, "curve": curve}
    print("\n" + json.dumps(result | {"peak_gb": peak_memory(network.device) / 2**30}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
