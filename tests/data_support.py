"""For the data tests: small helpers, and the code that a user would name in `_target_` and `transform`."""

import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from mixtune.config.sources import Source
from mixtune.data.examples.records import read_records
from mixtune.data.examples.shapes import Shaper
from mixtune.errors import UserError


def fields(path=None, **settings):
    source = Source(path=path and str(path), **settings)
    return [record.fields for record in read_records(source, "mixture.sources.data")]


def example(record, **settings):
    return Shaper(Source(**settings), "mixture.sources.data").example(record)


def turns(*contents, first="user"):
    roles = itertools.chain(["system"] * (first == "system"), itertools.cycle(["user", "assistant"]))
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def pieces(rows):
    """Every piece as (ids, supervised), sorted."""
    packed = rows.gather(np.arange(len(rows)))
    cuts = np.cumsum(packed.lengths)[:-1]
    pairs = zip(np.split(packed.ids, cuts), np.split(packed.supervised, cuts), strict=True)
    return sorted((ids.tolist(), supervised.tolist()) for ids, supervised in pairs if len(ids))


def texts(rows):
    """The pieces of a source that `Bytes` tokenized, sorted."""
    return sorted(bytes(id for id in ids if id < 256).decode() for ids, _ in pieces(rows))


def shard_bytes(cache_dir):
    found = sorted(Path(cache_dir).glob("sources/*/**/*"))
    return {str(path.relative_to(cache_dir)): path.read_bytes() for path in found if path.is_file()}


def in_new_process(config):
    """Prepare elsewhere. Gives `cached`, the fingerprint and the heavy imports; or else the error."""
    command = [sys.executable, __file__, json.dumps(config.to_dict())]
    return json.loads(subprocess.check_output(command, timeout=300).splitlines()[-1])


def _prepare(config):
    from mixtune.config.schema import Config
    from mixtune.data.prepare import prepare

    try:
        source = prepare(Config.from_dict(config))["data"]
    except UserError as error:
        return str(error)
    return [source.cached, source.fingerprint, sorted({"torch", "transformers"} & set(sys.modules))]


class Bytes:
    """A tokenizer in pure Python."""

    def __init__(self, spare=0, start=False, log=None, copies=1):
        self.eos_id, self.vocab_size = 256 + spare, 258 + spare
        self.bos_id = self.eos_id + 1 if start else None
        self.unpicklable = lambda: None
        if log:
            with open(Path(log, "built"), "a") as file:
                file.write(f"{os.getpid()}\n")
            # A worker waits for the others, or it could do all the work before they have started.
            deadline = time.monotonic() + 60
            while 1 < len(Path(log, "built").read_text().split()) < copies and time.monotonic() < deadline:
                time.sleep(0.02)

    def encode(self, text):
        if "poison" in text:
            raise KeyError("no such word")
        if "crash" in text:
            os._exit(7)
        return [999_999] if "stray" in text else list(text.encode())

    def decode(self, ids):
        return bytes(ids).decode(errors="replace")


def counting(count=None, prefix="line"):
    for number in range(count) if count else itertools.count():
        yield {"text": f"{prefix} {number}", "number": number}


def unreliable(folder):
    """3,000 records, which the files in `folder` can alter or cut short."""
    for number in range(3000):
        if number == 2500 and Path(folder, "fail").exists():
            raise ConnectionError("gone")
        yield {
            "text": f"{'changed' if number > 1500 and Path(folder, 'change').exists() else 'line'} {number}"
        }


def slow(folder):
    with open(Path(folder, "calls"), "a") as file:
        file.write("called\n")
    time.sleep(2)
    return counting(50)


def as_dataset(kind):
    import datasets

    dataset = datasets.Dataset.from_list(list(counting(5)))
    return {
        "dataset": dataset,
        "reordered": dataset.select([4, 3, 2, 1, 0]).select([4, 3, 2, 1, 0]).with_format("numpy"),
        "iterable": dataset.to_iterable_dataset(),
        "splits": datasets.DatasetDict(train=dataset, test=dataset.select([0])),
        "list": list(counting(5)),
    }[kind]


def with_table(record, index, table):
    if record["number"] == 1:
        return None
    return {
        "prompt": record["text"],
        "completion": f"{index}: {json.loads(Path(table).read_text())['reply']}",
    }


class Suffix:
    def __init__(self, suffix):
        self.suffix = suffix

    def __call__(self, record):
        return {"text": record["text"] + self.suffix}


def language(record):
    return {"text": str(record["meta"]["lang"])}


def divide(record):
    return {"text": str(1 / (record["number"] - 3))}


if __name__ == "__main__":
    print(json.dumps(_prepare(json.loads(sys.argv[1]))))
