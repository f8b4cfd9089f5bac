"""Record what a release stores, for the tests that hold later code to it.

    git worktree add ../release 1c12548
    PYTHONPATH=../release/src python tests/release_record.py tests/released/v2.tar.xz

The archive's name chooses its runs. It is written once, by its release, and never again: 4b734b5 wrote
v1 and v1_defaults, and 1c12548 wrote v2."""

import json
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
import time
from contextlib import closing
from pathlib import Path

# Stored configs hold absolute paths, so the tests replace this one with their own.
ROOT = Path("/tmp/mixtune-released")
COMMIT = "0123456789abcdef0123456789abcdef01234567"
WORDS = ["the", "work", "shall", "mean", "any", "form", "of", "this", "license", "you", "may"]
TRAIN = ["train.batch_size=4", "train.seq_len=64", "train.precision=fp32", "train.lr=2e-3"]
COMMON = ["--config-dir", f"{ROOT}/conf", "mixture=small", f"cache_dir={ROOT}/cache", *TRAIN]
LOCAL = [*COMMON, f"model.name={ROOT}/base"]
SCORED = [f"inference.data.path={ROOT}/qa.jsonl", "inference.data.prompt='{q}'", "inference.data.label=a"]
STOPPED = [*LOCAL, "task=train", "tracking=none", "train.steps=40", "train.eval_every=20"]
COMMANDS = {
    "stopped": STOPPED,
    "stopped_lora": [*STOPPED, "adapter=lora", "adapter.rank=2"],
    "lora": [
        *LOCAL,
        *SCORED,
        *["adapter=lora", "adapter.rank=2", "train.steps=4", "inference.max_new_tokens=4"],
        f"tracking.uri=sqlite:///{ROOT}/mlflow.db",
    ],
    "ledger": [
        *LOCAL,
        *SCORED,
        *["task=infer", "tracking=none", "inference.max_new_tokens=30", "inference.batch_tokens=128"],
    ],
    # A job's folder is named after its model and data, so these have names that do not move.
    "sweep": [
        *[*TRAIN, f"cache_dir={ROOT}/cache", "model.name=released/tiny", "task=train", "tracking=none"],
        *["mixture=none", "mixture.sources.a._target_=lines.read", "train.steps=2", "-m", "seed=1,2"],
    ],
}
OBJECTIVES = {"causal": "base", "dpo": "base", "kto": "base", "masked": "xlm-roberta"}
OBJECTIVES |= {"seq2seq": "t5", "classify": "bert"}
PLAIN = ["--config-dir", f"{ROOT}/conf", f"cache_dir={ROOT}/cache", "tracking=none"]
# Nothing here sets a key that a later release chooses by itself.
DEFAULTS = [*PLAIN, f"model.name={ROOT}/long", "train.precision=fp32"]
SEARCH = [*PLAIN, *TRAIN, f"model.name={ROOT}/base", "mixture=causal", "task=search", "train.steps=12"]
COMMANDS |= {
    kind: [
        *[*PLAIN, *TRAIN, "task=train", "train.steps=30", "train.eval_every=10"],
        *[f"objective={kind}", f"mixture={kind}", f"model.name={ROOT}/{model}"],
    ]
    for kind, model in OBJECTIVES.items()
}
COMMANDS |= {
    "defaults": [*DEFAULTS, "mixture=large", *SCORED],
    "defaults_ledger": [*DEFAULTS, *SCORED, "task=infer", "inference.batch_tokens=160"],
    "defaults_sweep": [
        *[f"cache_dir={ROOT}/cache", "model.name=released/long", "task=train", "tracking=none"],
        *["mixture=none", "mixture.sources.a._target_=lines.read", "-m", "seed=1,2"],
    ],
    "best": [*STOPPED, "train.eval_every=2", "train.select=best"],
    "adaptive": [*LOCAL, "task=train", "tracking=none", "train.steps=60", "sampler=adaptive"],
    "scored": [
        *[*LOCAL, *SCORED, "tracking=none", "train.steps=20", "train.score_every=5"],
        *["train.select=best", "train.select_by=predictions/accuracy"],
    ],
    "search": [*SEARCH, "search.trials=4"],
    "regmix": [*SEARCH, "search.method=regmix", "search.trials=8", "search.seeds=2"],
    "export": [*PLAIN, "task=export", f"export.model={ROOT}/lora"],
}
# Of each archive: the commands that ran to their end, and those that were stopped on the way.
ARCHIVES = {
    "v1": (["lora", "sweep"], ["stopped", "stopped_lora", "ledger"]),
    "v1_defaults": (["defaults_sweep"], ["defaults", "defaults_ledger"]),
    "v2": (
        ["search", "regmix", "lora", "export", "defaults_sweep"],
        ["defaults", "defaults_ledger", "scored", "best", "adaptive", *OBJECTIVES],
    ),
}


def arguments(name, root=ROOT, folder=None):
    key = "hydra.sweep.dir" if name.endswith("sweep") else "hydra.run.dir"
    return [word.replace(str(ROOT), str(root)) for word in COMMANDS[name]] + [
        f"{key}={root}/{folder or name}"
    ]


def environment(root=ROOT):
    return {"HF_HUB_CACHE": str(root / "hub"), "HF_HUB_OFFLINE": "1"}


def write_inputs():
    from support import make_tiny_model, write_jsonl

    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    make_tiny_model(ROOT / "base", "llama", **sizes, max_position_embeddings=128, tie_word_embeddings=True)
    make_tiny_model(ROOT / "long", "llama", **sizes, max_position_embeddings=4096, tie_word_embeddings=True)
    for name, model in (("tiny", "base"), ("long", "long")):
        repository = ROOT / f"hub/models--released--{name}"
        shutil.copytree(ROOT / model, repository / "snapshots" / COMMIT)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(COMMIT)
    draw = random.Random(0)

    def words(high):
        return " ".join(draw.choices(WORDS, k=draw.randint(1, high)))

    def chat(reply):
        return {"messages": [{"role": "user", "content": words(4)}, {"role": "assistant", **reply}]}

    (ROOT / "prose.txt").write_text("".join(words(30) + "\n" for _ in range(30)))
    write_jsonl(ROOT / "qa.jsonl", [{"q": words(6), "a": words(3)} for _ in range(40)])
    write_jsonl(ROOT / "chat.jsonl", [chat({"content": words(4)}) for _ in range(20)])
    # Version 1 of the cache holds an empty reply for a tool call that has no `content` key.
    calls = [chat({"tool_calls": [{"name": "f", "arguments": {}}]}) for _ in range(10)]
    for record in calls:
        record["messages"] += [{"role": "tool", "content": "1"}, {"role": "assistant", "content": "2"}]
    write_jsonl(ROOT / "calls.jsonl", calls)
    (ROOT / "lines.py").write_text("def read():\n    return [{'text': f'line {n}'} for n in range(40)]\n")
    sources = {
        "prose": {"path": f"{ROOT}/prose.txt", "holdout": 3},
        "qa": {"path": f"{ROOT}/qa.jsonl", "prompt": "{q}", "response": "{a}", "holdout": 4},
        "chat": {"path": f"{ROOT}/chat.jsonl", "holdout": 2},
        "calls": {"path": f"{ROOT}/calls.jsonl", "holdout": 1},
    }
    (ROOT / "conf/mixture").mkdir(parents=True)
    (ROOT / "conf/mixture/small.yaml").write_text(json.dumps({"sources": sources}))
    # Enough for several steps of 64 rows of 2,048 tokens, and so repetitive that it packs small.
    phrases = [words(12) + " " for _ in range(7)]
    lines = (f"{n} " + (phrases[n % 7] * 400)[: 700 + n % 5 * 150] + "\n" for n in range(2000))
    (ROOT / "large.txt").write_text("".join(lines))
    sources = {"large": {"path": f"{ROOT}/large.txt", "max_examples": 1800}, "qa": sources["qa"]}
    del sources["qa"]["holdout"]
    (ROOT / "conf/mixture/large.yaml").write_text(json.dumps({"sources": sources}))


def write_objectives():
    import objective_runs

    for kind, model in OBJECTIVES.items():
        if not (ROOT / model).exists():
            objective_runs.make_tiny_reader(ROOT / model, model)
        (folder := ROOT / "data" / kind).mkdir(parents=True)
        sources = objective_runs.write_sources("seq2seq" if kind == "causal" else kind, folder)
        (ROOT / f"conf/mixture/{kind}.yaml").write_text(json.dumps({"sources": sources}))


def write_interface():
    from mixtune.config import compose, keys
    from mixtune.config.schema import Config

    declared = {
        name: {"default": keys.default(field), "choices": list(keys.rules(field).choices or ())}
        for name, field in keys.declared(Config)
    }
    options = sorted(f"{path.parent.name}={path.stem}" for path in compose.CONF.glob("*/*.yaml"))
    (ROOT / "interface.json").write_text(json.dumps({"keys": declared, "options": options}, indent=1))


def run(words, stop_when=None):
    command = [sys.executable, "-m", "mixtune", *words]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | environment()) as process:
        if stop_when:
            while not stop_when():
                assert process.poll() is None
                time.sleep(0.002)
            process.send_signal(signal.SIGINT)
    assert process.returncode == (130 if stop_when else 0)


def has_steps(name):
    metrics, lines = ROOT / name / "metrics.jsonl", {"defaults": 1, "best": 9, "scored": 7}.get(name, 3)
    return lambda: metrics.exists() and metrics.read_text().count("\n") > lines


def has_results(name):
    def check():
        if not (path := ROOT / name / "inference/predictions.sqlite").exists():
            return False
        with closing(sqlite3.connect(path)) as ledger:
            return ledger.execute("select count(*) from results").fetchone()[0] >= 10

    return check


def main(archive):
    finished, stopped = ARCHIVES[archive.name.partition(".")[0]]
    shutil.rmtree(ROOT, ignore_errors=True)
    (ROOT / "expected").mkdir(parents=True)
    write_inputs()
    write_interface()
    if "dpo" in stopped:
        write_objectives()
    for name in finished:
        run(arguments(name))
    for name in stopped:
        # What the release makes of the same command when nothing stops it.
        infers = name.endswith("ledger")
        run(arguments(name, folder="whole"))
        result = "predictions.jsonl" if infers else "metrics.jsonl"
        shutil.copy(ROOT / "whole" / result, ROOT / "expected" / f"{name}.jsonl")
        shutil.rmtree(ROOT / "whole")
        run(arguments(name), has_results(name) if infers else has_steps(name))
    with tarfile.open(archive, "w:xz") as packed:
        packed.add(ROOT, ".")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
