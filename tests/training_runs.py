"""A small mixture, the settings that training tests share, and stock references to compare with."""

import json
import random
import time

import numpy as np
import psutil
import pytest
import torch
from support import read_jsonl, write_jsonl
from transformers import AutoModelForCausalLM

WORDS = [
    "the",
    "work",
    "shall",
    "mean",
    "any",
    "form",
    "of",
    "this",
    "license",
    "under",
    "copyright",
    "notice",
    "you",
    "may",
]


def write_mixture(folder):
    """Three sources of very uneven examples; some texts are longer than a row. Returns the arguments."""
    draw = random.Random(0)

    def words(low, high):
        return " ".join(draw.choices(WORDS, k=draw.randint(low, high)))

    (folder / "conf/mixture").mkdir(parents=True)
    (folder / "prose.txt").write_text("".join(words(2, 50) + "\n" for _ in range(40)))
    write_jsonl(folder / "qa.jsonl", [{"q": words(1, 6), "a": words(1, 8)} for _ in range(40)])
    write_jsonl(folder / "rare.jsonl", [{"text": words(3, 9)} for _ in range(12)])
    sources = {
        "prose": {"path": str(folder / "prose.txt"), "weight": 3, "holdout": 5},
        "qa": {
            "path": str(folder / "qa.jsonl"),
            "prompt": "{q}",
            "response": "{a}",
            "weight": 2,
            "holdout": 7,
        },
        "c++": {"path": str(folder / "rare.jsonl"), "weight": 1, "holdout": 2},
    }
    (folder / "conf/mixture/small.yaml").write_text(json.dumps({"sources": sources}))
    return ["--config-dir", str(folder / "conf"), "mixture=small", f"cache_dir={folder / 'cache'}"]


SETTINGS = [
    "task=train",
    "tracking=none",
    "train.steps=20",
    "train.batch_size=5",
    "train.seq_len=64",
    "train.precision=fp32",
    "train.lr=2e-3",
    "train.warmup=3",
    "train.weight_decay=0.1",
    "train.max_grad_norm=0.5",
    "train.eval_every=10",
]
# Long enough to be stopped halfway.
LONG = ("train.steps=70", "train.lr=5e-4")


def assert_same_curve(folder, reference, tolerance=1e-4):
    ours, theirs = (read_jsonl(each / "metrics.jsonl") for each in (folder, reference))
    assert [record["step"] for record in ours] == [record["step"] for record in theirs]
    for our, their in zip(ours, theirs, strict=True):
        assert our.keys() == their.keys()
        for name in our:
            if "loss" in name:
                assert our[name] == pytest.approx(their[name], abs=tolerance), (our["step"], name)
        assert our.get("grad_norm", 0) == pytest.approx(their.get("grad_norm", 0), rel=10 * tolerance)
        assert [our.get(name) for name in ("lr", "rows", "tokens")] == [
            their.get(name) for name in ("lr", "rows", "tokens")
        ]


@torch.no_grad()
def logits(model):
    model = model if isinstance(model, torch.nn.Module) else AutoModelForCausalLM.from_pretrained(model)
    return model(torch.arange(5, 45)[None]).logits


def stock_loss(model, examples):
    """The token-weighted loss of stock transformers, each example on its own."""
    total = count = 0
    for ids, supervised in examples:
        ids = torch.tensor(ids)[None]
        labels = torch.where(torch.tensor(supervised), ids, -100)
        targets = int((labels[0, 1:] != -100).sum())
        if targets:
            total, count = total + targets * model(input_ids=ids, labels=labels).loss, count + targets
    return total / count


def pieces_of(batch):
    ends = batch.lengths.cumsum()
    return [
        (batch.ids[end - length : end].tolist(), batch.supervised[end - length : end].tolist())
        for length, end in zip(batch.lengths, ends, strict=True)
    ]


@torch.no_grad()
def held_out_loss(model, folder):
    """What `eval/loss` of the run in `folder` would be for `model`, by stock transformers."""
    from mixtune.data.prepare import prepare

    holdouts = [source.holdout for source in prepare(folder.read_config()).values()]
    losses = [stock_loss(model.eval(), pieces_of(rows.gather(np.arange(len(rows))))) for rows in holdouts]
    return sum(losses).item() / len(losses)


def wait_for_step(process, folder, step):
    file = folder / "metrics.jsonl"
    deadline = time.monotonic() + 400
    while not (file.exists() and file.read_bytes().count(b"\n") > step):
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.005)


def ranks_of(process):
    """In the order of their ranks."""
    children = filter(is_running, psutil.Process(process.pid).children(recursive=True))
    return sorted(
        (child for child in children if child.name().startswith("mixtune-rank")), key=psutil.Process.name
    )


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_gone(processes):
    deadline = time.monotonic() + 60
    while any(map(is_running, processes)):
        assert time.monotonic() < deadline, [each.cmdline() for each in processes if is_running(each)]
        time.sleep(0.05)
