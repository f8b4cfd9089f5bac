"""Rewards as users write them, for TRL and for mixtune."""

import asyncio
import json
import multiprocessing
import os
import time
from pathlib import Path


def share_of_e(completions, **_):
    return [text.count("e") / max(1, len(text)) for text in completions]


def of_messages(completions, **_):
    return share_of_e([completion[0]["content"] for completion in completions])


def by_ids(completion_ids, **_):
    """Differs within nearly every group, and needs no text."""
    return [sum(ids) % 101 / 100 for ids in completion_ids]


def some_none(completion_ids, **_):
    return [None if ids[0] % 3 == 0 else 5 + sum(ids) % 101 / 100 for ids in completion_ids]


def only_even(completion_ids, n, **_):
    """Records with an odd `n` never teach."""
    return [reward * (1 - number % 2) for reward, number in zip(by_ids(completion_ids), n, strict=True)]


def constant(completion_ids, **_):
    return [1.0] * len(completion_ids)


def learnt_by_step_two(completion_ids, trainer_state, **_):
    return by_ids(completion_ids) if trainer_state.global_step < 2 else constant(completion_ids)


def logged(prompts, completion_ids, trainer_state, file, function="by_ids", **columns):
    """Writes down all that it is given."""
    rewards = globals()[function](completion_ids, **columns)
    columns.pop("log_metric")("mean", sum(filter(None, rewards)) / len(rewards))
    columns.pop("log_extra")("first", [ids[0] for ids in completion_ids])
    seen = {"prompts": prompts, "ids": completion_ids, "rewards": rewards, "step": trainer_state.global_step}
    with open(file, "a") as lines:
        lines.write(json.dumps(seen | columns) + "\n")
    return rewards


async def slowly(completion_ids, **_):
    await asyncio.sleep(0.3)
    return by_ids(completion_ids)


def with_a_time_limit(completion_ids, **_):
    """As one that runs a reply's code does, it ends a process that takes too long."""
    (process := multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))).start()
    process.join(0.05)
    process.terminate()
    process.join()
    return by_ids(completion_ids)


def longer_than(limit):
    return lambda completions, **_: [float(len(text) > limit) for text in completions]


def length_and_label(output, label, record):
    return {"score": len(output) + 1000 * (label == record["n"])}


def faulty(completion_ids, trainer_state, n, switch, **_):
    """Fails as the file `switch` says, once two steps are done."""
    how = Path(switch).read_text() if trainer_state.global_step >= 2 else ""
    if how:
        Path(switch).with_suffix(".record").write_text(str(n[0]))
    if how == "raises":
        raise KeyError("no such thing")
    if how == "hangs":
        time.sleep(600)
    if how == "crashes":
        os._exit(3)
    rewards = by_ids(completion_ids)
    return {"nan": [float("nan"), *rewards[1:]], "short": rewards[1:], "text": ["good"] * 4}.get(how, rewards)


def starts_with_a(completions, **_):
    return [text[0] == "A" for text in completions]


def its_gpu(completions, **_):
    return [int(os.environ["CUDA_VISIBLE_DEVICES"])] * len(completions)
