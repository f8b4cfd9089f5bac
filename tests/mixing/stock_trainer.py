"""One rank of test_trainer.py: the stock Trainer over `mixtune.mix`, recording what the model is fed."""

import functools
import itertools
import json
import sys
from pathlib import Path

import datasets
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

import mixtune

SIZES = {"reviews": 48, "pairs": 24, "few": 3}
WEIGHTS = {"reviews": 3, "pairs": 2, "few": 1}
PER_DEVICE, RANKS, STEPS = 2, 2, 24
# Dispatching joins the ranks' batches on rank 0, so it needs one shape, unless it splits one batch.
MODES = {
    "sharded": {"dispatch_batches": False},
    "dispatched": {"dispatch_batches": True},
    "dispatched_split": {"dispatch_batches": True, "split_batches": True},
}
CASES = list(itertools.product(MODES, (0, 2), (1, 2)))


def sources():
    def stream(name, shards, **columns):
        table = datasets.Dataset.from_dict({"index": range(SIZES[name]), **columns})
        return table.to_iterable_dataset(num_shards=shards)

    return {
        "reviews": stream("reviews", 4, words=[[1] * (1 + i % 7) for i in range(48)], stars=[1.0] * 48),
        "pairs": stream("pairs", 2, left=[[2] * (1 + i % 5) for i in range(24)], right=[[3, 4]] * 24),
        "few": stream("few", 1, letters=[[5], [5, 6], [5, 6, 7]]),
    }


def pad(examples, width=None):
    rows = [e.get("words") or e.get("letters") or e["left"] + e["right"] for e in examples]
    width = width or max(map(len, rows))
    return {
        "input_ids": torch.tensor([row + [0] * (width - len(row)) for row in rows]),
        "source": torch.tensor([list(SIZES).index(example["source"]) for example in examples]),
        "index": torch.tensor([example["index"] for example in examples]),
    }


class Heads(torch.nn.Module):
    """One head per source."""

    def __init__(self, log):
        super().__init__()
        self.embedding = torch.nn.EmbeddingBag(8, 4, padding_idx=0)
        self.heads = torch.nn.Linear(4, len(SIZES))
        self.log = log

    def forward(self, input_ids, source, index):
        self.log.steps[-1] += zip(source.tolist(), index.tolist(), strict=True)
        self.log.widths.add(input_ids.shape[1])
        return {"loss": self.heads(self.embedding(input_ids)).gather(1, source[:, None]).square().mean()}


class Log(TrainerCallback):
    def __init__(self):
        self.steps, self.widths = [], set()

    def on_step_begin(self, args, state, control, **_):
        self.steps.append([])


def train(folder, mode, workers, accumulation, resume=None, **options):
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=PER_DEVICE * (RANKS if mode == "dispatched_split" else 1),
        gradient_accumulation_steps=accumulation,
        dataloader_num_workers=workers,
        remove_unused_columns=False,
        accelerator_config=MODES[mode],
        report_to=[],
        disable_tqdm=True,
        **{"save_strategy": "no"} | options,
    )
    size = PER_DEVICE * RANKS * accumulation
    mixed = mixtune.mix(sources(), size, weights=WEIGHTS, homogeneous=True, source_key="source")
    log = Log()
    model = Heads(log)
    collator = functools.partial(pad, width=8 if mode == "dispatched" else None)
    trainer = Trainer(model, arguments, data_collator=collator, train_dataset=mixed, callbacks=[log])
    trainer.train(resume)
    return {
        "world_size": trainer.accelerator.num_processes,
        "loader": type(trainer.get_train_dataloader()).__name__,
        "steps": log.steps,
        "widths": sorted(log.widths),
        "weights": model.heads.weight.tolist(),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    results = {str(case): train(folder, *case) for case in CASES}
    results["unbroken"] = train(folder, "sharded", 2, 2, save_strategy="steps", save_steps=10)
    results["resumed"] = train(folder, "sharded", 2, 2, resume=str(folder / "checkpoint-10"))
    (folder / f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()
