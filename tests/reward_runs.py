"""Sources of prompts, and the settings that tests of sampled replies share."""

import json
import random

from support import write_jsonl
from training_runs import WORDS

GRPO = ["objective.kind=grpo", "objective.group_size=4", "objective.max_new_tokens=6", "train.batch_size=3"]


def prompts(folder, name="asks", count=24, as_messages=False, **keys):
    draw = random.Random(name)
    texts = [f"{n} " + " ".join(draw.choices(WORDS, k=draw.randint(1, 6))) for n in range(count)]
    lines = [
        {"prompt": [{"role": "user", "content": text}] if as_messages else text, "n": n}
        for n, text in enumerate(texts)
    ]
    return {"path": str(write_jsonl(folder / f"{name}.jsonl", lines)), "holdout": 0} | keys


def reward(name, **args):
    return {"_target_": f"reward_functions.{name}", "args": args}


def mixture(**sources):
    return f"mixture.sources={json.dumps(sources)}"


def command(folder, **sources):
    """The start of a command that trains on these sources."""
    (folder / "conf/mixture").mkdir(parents=True, exist_ok=True)
    (folder / "conf/mixture/own.yaml").write_text(json.dumps({"sources": sources}))
    return ["--config-dir", "conf", "mixture=own", "objective=grpo", *GRPO[1:]]
