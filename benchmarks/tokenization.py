"""From a file to rows that are ready to train on: mixtune beside `datasets.map` and TRL.

    python benchmarks/tokenization.py [smollm2 pythia chat python scale cap] [--scale 0.1]

Every measurement runs in a process of its own, on an empty cache. Imports are not timed."""

import argparse
import json
import multiprocessing
import os
import random
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import xxhash
from harness import DATA, compare, report

from mixtune import console, files

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "pythia": "EleutherAI/pythia-70m"}
SEQ_LEN = 2048
# TRL finds replies only through generation markers, so both sides get ChatML with them.
CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}"
    "{% if message['role'] == 'assistant' %}"
    "{% generation %}{{ message['content'] + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ message['content'] + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


class WordPieces:
    """A tokenizer in pure Python: the longest known piece first, else UTF-8 bytes."""

    def __init__(self, vocabulary):
        self.pieces = json.loads(Path(vocabulary).read_text())
        self.ids = {piece: 256 + number for number, piece in enumerate(self.pieces)}
        self.eos_id = 256 + len(self.pieces)
        self.vocab_size = self.eos_id + 1

    def encode(self, text):
        ids = []
        for word in re.findall(r"\s?\w+|[\s\S]", text):
            while word:
                end = len(word)
                while end and word[:end] not in self.ids:
                    end -= 1
                ids += [self.ids[word[:end]]] if end else word[0].encode()
                word = word[end or 1 :]
        return ids

    def decode(self, ids):
        parts = [bytes([id]) if id < 256 else self.pieces[id - 256].encode() for id in ids]
        return b"".join(parts).decode(errors="replace")


def conversations(data):
    found = [record["messages"] for record in json.loads((data / "chat_messages.json").read_bytes())]
    pairs = [
        (r["instruction"] + " " + r["context"], r["response"])
        for r in json.loads((data / "dolly_train.json").read_bytes())
    ]
    pairs += [
        (r["question"], r["answer"])
        for r in map(json.loads, (data / "gsm8k_train.jsonl").read_bytes().splitlines())
    ]
    return found + [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in pairs]


def varied(text, chance):
    """Splice one word in 30 with another, so that the vocabulary grows with the corpus as a real one's does,
    and a tokenizer's cache of words is not flattered by repetition."""
    words = text.split(" ")
    for _ in range(round(len(words) / 30 + chance.random() - 0.5)):
        at, other = chance.randrange(len(words)), chance.choice(words)
        words[at] = words[at][: chance.randint(2, 6)] + other[-chance.randint(2, 5) :]
    return " ".join(words).strip()


def write_corpus(path, data, megabytes, chat=False):
    chance, chats = random.Random(0), conversations(data)
    texts = ["\n".join(turn["content"] for turn in turns) for turns in chats]
    texts += (data / "tiny_shakespeare.txt").read_text().split("\n\n")
    texts += [line for file in sorted(data.glob("udhr/*.txt")) for line in file.read_text().splitlines()]
    with path.open("wb") as file:
        size = 0
        while size < megabytes * 1e6:
            if chat:
                turns = chance.choice(chats)
                record = {"messages": [turn | {"content": varied(turn["content"], chance)} for turn in turns]}
            else:
                record = {"text": varied("\n\n".join(chance.choices(texts, k=chance.randint(1, 5))), chance)}
            size += file.write(json.dumps(record, ensure_ascii=False).encode() + b"\n")
    return path


def corpus(args, megabytes, chat=False):
    path = args.corpora / f"{'chat' if chat else 'text'}-{megabytes:g}.jsonl"
    if not path.exists():
        with files.atomic(path) as scratch:
            write_corpus(scratch, args.data, megabytes, chat)
    return path.resolve()


def digest(ids, lengths, supervised=None):
    """Of the examples' ids in order or, with a mask, of ids and masks in any order."""
    ids, ends = np.asarray(ids, np.int64), np.cumsum(lengths, dtype=np.int64)
    if supervised is None:
        return xxhash.xxh3_64_hexdigest(ids.tobytes() + ends.tobytes())
    # TRL keeps an example whose reply lies wholly beyond the row, and mixtune drops it.
    marked = [one for one in np.split(ids * 2 + supervised, ends[:-1]) if (one % 2).any()]
    return xxhash.xxh3_64_hexdigest(b"".join(sorted(xxhash.xxh3_64_digest(one.tobytes()) for one in marked)))


def overrides(path, model, cache, *more):
    source = ["mixture=file", f"mixture.sources.data.path={path}", "mixture.sources.data.holdout=0"]
    return [*source, f"model.name={model}", f"cache_dir={cache}", f"train.seq_len={SEQ_LEN}", *more]


def ours(path, model, work, *more, check=True):
    from mixtune.config.compose import compose
    from mixtune.data.builder.encoder import EXAMPLE
    from mixtune.data.prepare import prepare
    from mixtune.data.store import cache

    config = compose(overrides(path, model, work / "cache", *more))
    started = time.perf_counter()
    source = prepare(config)["data"]
    seconds, found = time.perf_counter() - started, None
    (folder,) = cache.entries(config.cache_dir)
    if check and config.model.chat_template:
        rows = source.train.gather(np.arange(source.rows))
        found = digest(rows.ids, rows.lengths, rows.supervised)
    elif check:
        lengths = np.fromfile(folder / "examples.bin", EXAMPLE)["length"]
        found = digest(np.fromfile(folder / "tokens.bin", "<u2"), lengths)
    shutil.rmtree(folder)
    return seconds, found


def remember_tokenizer(model, work, *more):
    """Loading the tokenizer through transformers is start-up, on both sides."""
    from mixtune.config.compose import compose
    from mixtune.data.builder.identity import identify_tokenizer

    config = compose(overrides("unread", model, work / "cache", *more))
    identify_tokenizer(config.model, config.cache_dir)


def flat(dataset, name):
    column = dataset.data.column(name).combine_chunks()
    return column.flatten().to_numpy(), column.value_lengths().to_numpy()


def datasets_map(path, model, work, **settings):
    import datasets
    from transformers import AutoTokenizer

    if isinstance(model, WordPieces):
        encode, end = (lambda texts: map(model.encode, texts)), model.eos_id
    else:
        tokenizer = AutoTokenizer.from_pretrained(model)
        end = tokenizer.eos_token_id

        def encode(texts):
            return tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"]

    with tempfile.TemporaryDirectory(dir=work) as cache:
        started = time.perf_counter()
        dataset = datasets.Dataset.from_json(str(path), cache_dir=cache).map(
            lambda batch: {"input_ids": [[*ids, end] for ids in encode(batch["text"])]},
            batched=True,
            remove_columns=["text"],
            **settings,
        )
        return time.perf_counter() - started, digest(*flat(dataset, "input_ids"))


def trl_prepare(path, model, work, num_proc):
    import datasets
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(model, chat_template=CHATML)
    tiny = LlamaForCausalLM(
        LlamaConfig(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    )
    with tempfile.TemporaryDirectory(dir=work) as cache:
        options = {"packing": True, "max_length": SEQ_LEN, "assistant_only_loss": True, "use_cpu": True}
        args = SFTConfig(cache, dataset_num_proc=num_proc, bf16=False, report_to=[], **options)
        with path.open() as file:
            one = datasets.Dataset.from_list([json.loads(file.readline())] * 2)
        trainer = SFTTrainer(tiny, args, train_dataset=one, processing_class=tokenizer)
        started = time.perf_counter()
        dataset = datasets.Dataset.from_json(str(path), cache_dir=cache)
        dataset = trainer._prepare_dataset(dataset, tokenizer, args, True, None, "train")
        seconds = time.perf_counter() - started
        ids, labels, lengths = (flat(dataset, name)[0] for name in ("input_ids", "labels", "seq_lengths"))
        return seconds, digest(ids, lengths, labels != -100)


def _answer(function, pipe):
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115  Notices and progress bars.
    try:
        pipe.send(function())
    except Exception as error:
        pipe.send(RuntimeError(repr(error)))


def private_megabytes(pid):
    """Resident memory that no file backs, of a process and its children."""
    import psutil

    total = 0
    try:
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            info = process.memory_info()
            total += info.rss - info.shared
    except psutil.NoSuchProcess:
        pass
    return total / 1e6


def apart(function, peaks=None):
    """Call `function` in another process: a new one for mixtune, a fork that has its imports for a peer."""
    context = multiprocessing.get_context("fork" if function.func in (datasets_map, trl_prepare) else "spawn")
    ours_end, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(function, theirs))
    process.start()
    theirs.close()
    peak = 0
    while peaks is not None and not ours_end.poll(0.05):
        peak = max(peak, private_megabytes(process.pid))
    answer = ours_end.recv()
    process.join()
    if isinstance(answer, Exception):
        raise answer
    if peaks is not None:
        peaks.append(peak)
    return answer


def race(title, contenders, repeats):
    """Time the contenders, and insist that all give the same ids."""
    digests = set()

    def timed(function):
        seconds, found = apart(function)
        digests.add(found)
        return seconds

    medians = compare(title, {name: partial(timed, call) for name, call in contenders.items()}, "s", repeats)
    if len(digests) != 1:
        raise SystemExit("the ids differ")
    console.say("The ids are equal.")
    return medians


def import_peers():
    import datasets
    import transformers
    from transformers import AutoTokenizer  # noqa: F401

    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()


def best_setting(title, path, model, work, settings):
    labels = [", ".join(f"{key}={value}" for key, value in options.items()) for options in settings]
    calls = [partial(datasets_map, path, model, work, **options) for options in settings]
    times = list(race(title, dict(zip(labels, calls, strict=True)), 1).values())
    return labels[times.index(min(times))], settings[times.index(min(times))]


def text(name, args, work):
    import_peers()
    model, size = MODELS[name], 100 * args.scale
    path = corpus(args, size)
    if args.map:
        best = {"batch_size": args.map[0], "num_proc": args.map[1] or None}
        label = f"batch_size={best['batch_size']}, num_proc={best['num_proc']}"
    else:
        settings, sample = [{"batch_size": count} for count in (256, 1000)], corpus(args, size / 16)
        _, best = best_setting(f"{name}: map's batch size, on a sample", sample, model, work, settings)
        # On the whole corpus, as starting processes would count for too much on a sample.
        settings = [best | {"num_proc": count} for count in (None, len(os.sched_getaffinity(0)))]
        label, best = best_setting(f"{name}: map's processes", path, model, work, settings)
    apart(partial(remember_tokenizer, model, work))
    contenders = {
        "mixtune": partial(ours, path, model, work),
        f"map(batched, {label})": partial(datasets_map, path, model, work, **best),
    }
    seconds, peer = race(f"{name}: {size:g} MB of text", contenders, args.repeats).values()
    console.say(f"mixtune is {peer / seconds:.1f}x as fast.")


def chat(args, work):
    import_peers()
    from trl import SFTTrainer  # noqa: F401

    model, path = MODELS["smollm2"], corpus(args, 10 * args.scale, chat=True)
    (work / "chatml.jinja").write_text(CHATML)
    template = f"model.chat_template={work / 'chatml.jinja'}"
    apart(partial(remember_tokenizer, model, work, template))
    contenders = {"mixtune": partial(ours, path, model, work, template)}
    for count in (None, len(os.sched_getaffinity(0))):
        contenders[f"TRL, dataset_num_proc={count}"] = partial(trl_prepare, path, model, work, count)
    medians = race(f"{10 * args.scale:g} MB of chat, with reply masks and packing", contenders, args.repeats)
    seconds = medians.pop("mixtune")
    console.say(f"mixtune is {min(medians.values()) / seconds:.1f}x as fast as the better one.")


def python(args, work):
    import_peers()
    path = corpus(args, 25 * args.scale)
    words = re.findall(r"\s?\w+", (args.data / "tiny_shakespeare.txt").read_text())
    pieces = sorted({word[:end] for word in words for end in (1, 2, 3, len(word))})
    (work / "pieces.json").write_text(json.dumps(pieces))
    custom = [
        "model.tokenizer._target_=tokenization.WordPieces",
        f"model.tokenizer.args.vocabulary={work / 'pieces.json'}",
    ]
    contenders = {
        f"mixtune, {count} worker(s)": partial(
            ours, path, "unused", work, *custom, f"tokenization.workers={count}"
        )
        for count in (1, 2)
    }
    contenders["map(batched, num_proc=2)"] = partial(
        datasets_map, path, WordPieces(work / "pieces.json"), work, num_proc=2
    )
    one, two, peer = race(
        f"{25 * args.scale:g} MB with a Python tokenizer", contenders, args.repeats
    ).values()
    console.say(f"2 workers are {one / two:.2f}x as fast as 1, and {peer / two:.2f}x as fast as the peer.")


def scale(args, work):
    sizes = [100 * args.scale, 1000 * args.scale]
    paths = {f"{size:g} MB": corpus(args, size) for size in sizes}
    apart(partial(remember_tokenizer, MODELS["smollm2"], work))
    peaks = {name: [] for name in paths}

    def timed(name):
        return apart(partial(ours, paths[name], MODELS["smollm2"], work, check=False), peaks[name])[0]

    small, large = compare("Time", {name: partial(timed, name) for name in paths}, "s", args.repeats).values()
    low, high = report("Peak private memory", peaks, "MB").values()
    console.say(f"At 10x the data, time grows {large / small:.1f}x and private memory {high / low:.2f}x.")


def tiny_model(folder):
    from transformers import AutoTokenizer, GPTNeoXConfig

    AutoTokenizer.from_pretrained(MODELS["pythia"]).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    GPTNeoXConfig(vocab_size=50304, **sizes).save_pretrained(folder)


def cap(args, work):
    """Prepare and train with every process's private memory limited to less than the shards."""
    limit = int(args.cap * 1e6)
    (work / "corpus").mkdir()
    for number in range(round(2.4 * args.cap / 100)):
        (work / "corpus" / f"{number}.jsonl").symlink_to(corpus(args, 100))
    apart(partial(tiny_model, work / "model"))
    more = ["task=train", "model.init=random", "train.steps=3", "train.batch_size=2", "train.seq_len=256"]
    more += ["train.precision=fp32", "tracking=none", f"hydra.run.dir={work / 'run'}"]
    command = [
        sys.executable,
        "-m",
        "mixtune",
        *overrides(work / "corpus", work / "model", work / "capped", *more),
    ]
    subprocess.run(
        command, check=True, preexec_fn=partial(resource.setrlimit, resource.RLIMIT_DATA, (limit, limit))
    )
    (tokens,) = (work / "capped").glob("sources/*/tokens.bin")
    size = tokens.stat().st_size
    if size <= limit:
        raise SystemExit(f"the shards are only {size / 1e6:,.0f} MB")
    console.say(
        f"{size / 1e6:,.0f} MB of shards were prepared and trained on under a cap of {args.cap:,.0f} MB."
    )


def main():
    parts = {name: partial(text, name) for name in MODELS} | {
        "chat": chat,
        "python": python,
        "scale": scale,
        "cap": cap,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; else all")
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of public data")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every corpus's size")
    parser.add_argument("--cap", type=float, default=1000, help="the cap on private memory, in MB")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--corpora", type=Path, help="keep the generated corpora in this folder")
    parser.add_argument(
        "--map",
        type=int,
        nargs=2,
        metavar=("BATCH", "PROCESSES"),
        help="skip the search for map's best setting",
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as root:
        args.corpora = args.corpora or Path(root)
        for name in args.parts or parts:
            with tempfile.TemporaryDirectory(dir=root) as work:
                parts[name](args, Path(work))


if __name__ == "__main__":
    main()
