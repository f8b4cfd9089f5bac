"""What the audit finds in real data with planted faults, what that is worth, and what it costs.

python benchmarks/audit.py [copies swapped labels excluding leaked preparing scale] [--examples 1000000]"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import DATA, compare, report
from tokenization import conversations

from mixtune import console

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import planted

READER, LEARNER = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"
TEMPLATE = "Read the text below closely, and answer as the guidelines require.\nText: {}\nYour answer:"


def write(path, pairs, names=("prompt", "completion")):
    with path.open("w") as file:
        file.writelines(json.dumps(dict(zip(names, pair, strict=True))) + "\n" for pair in pairs)
    return path


def mixtune(work, name, sources, *more):
    """Run the command into `work / name`. Returns its seconds and its peak in GB."""
    given = [
        f"mixture.sources.{x}.{key}={value}" for x, keys in sources.items() for key, value in keys.items()
    ]
    given += ["tracking=none", f"cache_dir={work / 'cache'}", f"hydra.run.dir={work / name}", *more]
    with (work / "log").open("w") as log:
        started = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "mixtune", "mixture=none", *given], stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit((work / "log").read_text())
    return time.perf_counter() - started, usage.ru_maxrss / 2**20


def flagged(folder, source, *kinds):
    findings = json.loads((folder / "audit.json").read_text())["findings"]
    return {
        at
        for x in findings
        if x["source"] == source and (x["kind"] in kinds or not kinds)
        for at in x["records"]
    }


def shares(found, planted_at, clean_at):
    return [f"{len(found & set(among)) / len(among):.1%}" for among in (planted_at, clean_at)]


def copies(args, work):
    rows = []
    for name in ("gsm8k", "dolly", "chats", "reviews"):
        for template in ("{}", TEMPLATE):
            chance, pairs = random.Random(7), planted.distinct(planted.real(args.data, name))
            chance.shuffle(pairs)
            count = min(300, len(pairs) // 4)
            test, clean = pairs[:count], pairs[count:]
            added = [planted.retyped(pair, chance) for pair in clean[:count] + test]
            data = write(work / "data.jsonl", [(template.format(a), b) for a, b in clean + added])
            scored = f"inference.data.path={write(work / 'test.jsonl', test)}"
            mixtune(work, "out", {"data": {"path": data}}, "task=audit", "audit.sample=0", scored)
            first, kept = len(clean), range(len(clean))
            repeats = shares(flagged(work / "out", "data", "duplicate"), range(first, first + count), kept)
            leaks = shares(
                flagged(work / "out", "data", "leak"), range(first + count, first + 2 * count), kept
            )
            rows.append(
                [
                    name,
                    template != "{}",
                    first,
                    repeats[0],
                    leaks[0],
                    shares(flagged(work / "out", "data"), kept, kept)[0],
                ]
            )
    console.table(["data", "templated", "clean", "duplicates found", "leaks found", "clean flagged"], rows)


def swapped(args, work):
    pairs = planted.real(args.data, "dolly")
    random.Random(1).shuffle(pairs)
    # The rule was tuned on the first 1,200.
    damaged, wrong = planted.swapped(pairs[1200:1700], 0.3, random.Random(0))
    audited(work, {"path": write(work / "data.jsonl", damaged)}, "mismatch", wrong, len(damaged))


def audited(work, source, kind, wrong, count, *more):
    seconds, _ = mixtune(work, "audit", {"data": source}, "task=audit", f"model.name={READER}", *more)
    clean = set(range(count)) - wrong
    found, others = shares(flagged(work / "audit", "data", kind), wrong, clean)
    anything = shares(flagged(work / "audit", "data"), wrong, clean)[1]
    console.say(
        f"{kind}: {found} found, and {others} of the clean ({anything} by any check), in {seconds:.0f} s"
    )


def labels(args, work):
    chance, pairs = random.Random(0), planted.distinct(planted.real(args.data, "reviews"))
    chance.shuffle(pairs)
    other, wrong = {"positive": "negative", "negative": "positive"}, set(chance.sample(range(680), 136))
    damaged = [(text, other[label] if at in wrong else label) for at, (text, label) in enumerate(pairs[:680])]
    audited(work, {"path": write(work / "data.jsonl", damaged)}, "wrong_label", wrong, len(damaged))


def excluding(args, work):
    """Short instructions, of which 40% have another's reply, with and without the audit's list."""
    pairs = [(a, b) for a, b in planted.real(args.data, "dolly") if len(a) < 120 and 30 < len(b) < 120]
    random.Random(2).shuffle(pairs)
    damaged, wrong = planted.swapped(pairs[:200], 0.4, random.Random(0))
    source = {
        "path": write(work / "data.jsonl", damaged),
        "eval_path": write(work / "eval.jsonl", pairs[200:260]),
    }
    audited(work, source, "mismatch", wrong, len(damaged))
    fixed = [f"model.name={READER}", "train.select=last", "train.eval_every=1000", "train.epochs=1"]
    fixed += ["train.batch_size=4", "train.seq_len=256", "train.lr=2e-4"]
    losses = {"damaged": [], "excluded": []}
    for seed in range(3):
        for name, more in zip(
            losses, ({}, {"exclude": work / "audit" / "exclude" / "data.json"}), strict=True
        ):
            mixtune(work, f"{name}{seed}", {"data": source | more}, "task=train", *fixed, f"seed={seed}")
            losses[name].append(metrics(work / f"{name}{seed}")["eval/loss"])
            console.say(f"{name}, seed {seed}: held-out loss {losses[name][-1]:.3f}")
    report("Held-out loss", losses, "nats")


def metrics(folder):
    return json.loads((folder / "summary.json").read_text())["metrics"]


def leaked(args, work):
    """A classifier that learns its few reviews by heart, and is scored on others."""
    chance, pairs = random.Random(0), planted.distinct(planted.real(args.data, "reviews"))
    chance.shuffle(pairs)
    test, names = pairs[:300], ("text", "label")
    parts = {"test": test, "train": pairs[300:500], "exact": test + pairs[500:520]}
    parts["retyped"] = [planted.retyped(pair, chance) for pair in test[:180]] + pairs[500:520]
    parts["none"] = pairs[500:520]
    paths = {name: write(work / f"{name}.jsonl", part, names) for name, part in parts.items()}
    fixed = ["objective=classify", f"model.name={LEARNER}", "inference.data.label=label", "train.select=last"]
    fixed += ["train.epochs=4", "train.lr=5e-5", "train.eval_every=1000"]
    rows = []
    for case, own, other, scored in (
        ("no leak", {"holdout": 0}, "none", "test"),
        ("retyped copies", {"holdout": 0}, "retyped", "test"),
        ("a copy of eval_path", {"eval_path": paths["test"]}, "exact", "test"),
        ("the training file", {"holdout": 0}, "none", "train"),
    ):
        sources = {"own": {"path": paths["train"], **own}, "other": {"path": paths[other], "holdout": 0}}
        mixtune(work, f"run{len(rows)}", sources, *fixed, f"inference.data.path={paths[scored]}")
        found = metrics(work / f"run{len(rows)}")
        scores = [found.get(f"predictions/{name}") for name in ("accuracy_unseen", "accuracy")]
        rows.append([case, found["predictions/seen"], *("-" if x is None else f"{x:.1%}" for x in scores)])
    console.table(["case", "seen", "accuracy of the rest", "of all"], rows)


def invented(data, count, repeated=0.0):
    """Examples of about 500 characters, from runs of three real words. A share are retyped copies."""
    words = [word for chat in conversations(data) for turn in chat for word in turn["content"].split()]
    chance, recent = random.Random(0), []

    def text(runs):
        starts = (chance.randrange(len(words) - 3) for _ in range(runs))
        return " ".join([word for at in starts for word in words[at : at + 3]]) + "."

    for at in range(count):
        is_copy = at % round(1 / repeated) == 1 if repeated else False
        recent = [*recent[-99:], (text(chance.randint(3, 15)), text(chance.randint(3, 35)))]
        yield planted.retyped(recent.pop(-2), chance) if is_copy else recent[-1]


def preparing(args, work):
    public = {
        name: {"path": write(work / f"{name}.jsonl", planted.real(args.data, name))}
        for name in ("gsm8k", "dolly", "chats", "reviews")
    }
    chats = write(work / "many.jsonl", invented(args.data, 100_000))
    texts = write(work / "text.jsonl", ([f"{a}\n{b}"] for a, b in invented(args.data, 200_000)), ["text"])
    cases = {
        "four public sets": public,
        "50 MB of chats": {"data": {"path": chats}},
        "100 MB of text": {"data": {"path": texts}},
    }

    def prepare(sources, keep):
        # The tokenizer's notes stay, which spares both sides the import of transformers.
        shutil.rmtree(work / "cache" / "sources", ignore_errors=True)
        for note in (work / "cache" / "notes").glob("*"):
            if b'"copies"' in note.read_bytes()[:200]:
                note.unlink()
        return mixtune(
            work, "out", sources, "task=prepare", f"model.name={READER}", f"mixture.keep_copies={keep}"
        )[0]

    prepare(public, True)
    for title, sources in cases.items():
        contenders = {
            "unchecked": lambda x=sources: prepare(x, True),
            "default": lambda x=sources: prepare(x, False),
        }
        medians = compare(f"task=prepare, {title}", contenders, "s")
        console.say(f"The checks add {medians['default'] / medians['unchecked'] - 1:.0%}.")


def by_datasketch(path):
    """Its fastest way, on three-word shingles. It confirms no pair."""
    import xxhash
    from datasketch import MinHash, MinHashLSH

    def shingles():
        for line in path.open():
            words = planted.unpunctuated(" ".join(json.loads(line).values()), None).split()
            yield [" ".join(three).encode() for three in zip(words, words[1:], words[2:], strict=False)]

    index, found = MinHashLSH(threshold=0.5, num_perm=64), set()
    for at, sketch in enumerate(MinHash.generator(shingles(), num_perm=64, hashfunc=xxhash.xxh32_intdigest)):
        if index.query(sketch):
            found.add(at)
        index.insert(at, sketch, check_duplication=False)
    return found


def scale(args, work):
    import resource

    rows = []
    for count in (args.examples // 4, args.examples):
        path, wanted = write(work / "data.jsonl", invented(args.data, count, 0.05)), range(1, count, 20)
        clean = set(range(count)).difference(wanted)
        seconds, peak = mixtune(work, "out", {"data": {"path": path}}, "task=audit", "audit.sample=0")
        found = shares(flagged(work / "out", "data", "duplicate"), wanted, clean)
        rows.append(["the whole audit", f"{count:,}", f"{seconds:.0f}", f"{peak:.2f}", *found])
        if count < args.examples:
            started = time.perf_counter()
            found = shares(by_datasketch(path), wanted, clean)
            seconds, peak = (
                time.perf_counter() - started,
                resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
            )
            rows.append(["datasketch", f"{count:,}", f"{seconds:.0f}", f"{peak:.2f}", *found])
    console.table(["", "examples", "seconds", "peak GB", "copies found", "others flagged"], rows)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (copies, swapped, labels, excluding, leaked, preparing, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--examples", type=int, default=1_000_000)
    arguments = parser.parse_args()
    for case in arguments.cases:
        with tempfile.TemporaryDirectory() as scratch:
            cases[case](arguments, Path(scratch))
