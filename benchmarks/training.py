"""Training beside TRL and the stock Trainer: python benchmarks/training.py [dolly shakespeare memory]

Each contender trains for one epoch on the same examples, in the same precision, in a fresh process with the
same environment. Only the steps are timed, and only real tokens count.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from harness import DATA, report
from transformers import AutoModelForCausalLM, AutoTokenizer

from mixtune import console
from mixtune.config.compose import compose
from mixtune.data.prepare import prepare
from mixtune.launch.world import World
from mixtune.mixing.batches import iter_batches
from mixtune.mixing.plan import make_schedule
from mixtune.models.precision import fastest_first
from mixtune.objectives.micro_batches import Splitter
from mixtune.runs.folder import RunFolder
from mixtune.runs.metrics import MetricsLog
from mixtune.training.device import matmul_rate

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PRECISION = fastest_first("auto", DEVICE)[0]
SMOL, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"
# mixtune sets this allocator policy and these cache sizes for itself, so every contender gets them.
ENVIRONMENT = os.environ | {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
ENVIRONMENT |= {"LRU_CACHE_CAPACITY": "128", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128"}
ENVIRONMENT |= {"HF_HUB_DISABLE_TELEMETRY": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
ENVIRONMENT |= {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
ROWS = 2  # Rows of 512 a step: about as many tokens as TRL's default of 8 Dolly examples.
_LEAN = {"gradient_checkpointing": False}
_PACKED = _LEAN | {"packing": True, "per_device_train_batch_size": 1, "gradient_accumulation_steps": ROWS}
_ONE_PASS = {"per_device_train_batch_size": ROWS, "gradient_accumulation_steps": 1}
_EAGER = {"attention": "eager"}
_SORTED = {"train_sampling_strategy": "group_by_length"}
TRL: dict[str, dict[str, Any]] = {
    "defaults": {},
    "packed": _PACKED,
    "packed-eager": _PACKED | _EAGER,
    "packed-one-pass": _PACKED | _ONE_PASS,
    "packed-one-pass-eager": _PACKED | _ONE_PASS | _EAGER,
    "packed-eager-compiled": _PACKED | _EAGER | {"torch_compile": True},
    "unpadded-eager": _LEAN | _EAGER | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},
    "sorted-eager": _LEAN
    | _EAGER
    | _SORTED
    | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
}


def run_peer(work: Path, job: dict[str, Any], script_name: str = "training_peer.py") -> dict[str, float]:
    job = {"precision": PRECISION, "output": str(work / "peer")} | job
    script = Path(__file__).with_name(script_name)
    done = subprocess.run(
        [sys.executable, script, json.dumps(job)], env=ENVIRONMENT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def run_mixtune(work: Path, overrides: list[str]) -> tuple[dict[str, float], RunFolder]:
    """The real command, with MLflow on."""
    folder = RunFolder(tempfile.mkdtemp(dir=work))
    command = [sys.executable, "-m", "mixtune", *overrides, f"hydra.run.dir={folder.path}"]
    beside: dict[int, float] = {}  # Per step, CPU seconds so far of the parent and the tracking process.
    with open(work / "log", "w") as log:
        process = psutil.Popen(command, cwd=work, env=ENVIRONMENT, stdout=log, stderr=log)
        while process.poll() is None:
            time.sleep(0.25)
            with suppress(psutil.Error, FileNotFoundError):
                step = folder.metrics_file.read_bytes().count(b"\n") - 1
                if step not in beside:
                    others = [each for each in process.children(recursive=True) if "-rank" not in each.name()]
                    beside[step] = sum(sum(each.cpu_times()[:2]) for each in [process, *others])
    assert process.wait() == 0, (work / "log").read_text()
    steps = folder.metrics()[1:]
    seconds = [step.get("step_seconds") or step["tokens"] / step["tokens_per_second"] for step in steps]
    # From step 1, since MLflow's start-up overlaps the first.
    first, last = min(step for step in beside if step >= min(1, len(steps))), max(beside)
    return {
        "seconds": sum(seconds),
        "median_step": statistics.median(seconds),
        "tokens": sum(step["tokens"] for step in steps),
        "peak_gb": steps[-1]["peak_memory_gb"],
        "flops": sum(step["mfu"] * each for step, each in zip(steps, seconds, strict=True)) / sum(seconds),
        "tracking": (beside[last] - beside[first]) / (sum(seconds[first:last]) or float("nan")),
    }, folder


def run_sources(work: Path, sources: dict[str, Any], *overrides: str) -> tuple[dict[str, float], RunFolder]:
    """Train SmolLM2 on a mixture of these."""
    (work / "mixture").mkdir(exist_ok=True)
    (work / "mixture/bench.yaml").write_text(json.dumps({"sources": sources}))
    command = ["--config-dir", str(work), "mixture=bench", "task=train", f"model.name={SMOL}"]
    command += [f"train.precision={PRECISION}", f"cache_dir={work / 'cache'}"]
    return run_mixtune(work, [*command, *overrides])


def loading_seconds(folder: RunFolder) -> float:
    """All that the rank does for a run's steps besides the model: load, split and log."""
    config = folder.read_config()
    sources = prepare(config)
    batches = iter_batches(
        make_schedule(config.sampler, config.mixture, config.train, config.seed, sources),
        [source.train for source in sources.values()],
    )
    splitter, log = Splitter(World(), True, 1024, None), MetricsLog(folder.path / "again.jsonl", 0)
    records, start = folder.metrics()[1:], time.perf_counter()
    for batch, record in zip(batches, records, strict=True):
        splitter.split(batch)
        log.write(record)
    return time.perf_counter() - start


def one_epoch(work: Path, overrides: list[str], precision: str = PRECISION) -> tuple[list[str], Any]:
    """The overrides of a one-process run on a source without a holdout, and that source."""
    overrides = [*overrides, "task=train", "backend=single", "launcher=local", "backend.processes=null"]
    overrides += [f"train.precision={precision}", f"cache_dir={work / 'cache'}"]
    overrides += ["train.epochs=1", "train.lr=2e-5"]  # As the peers have.
    (source,) = prepare(compose(overrides)).values()
    return overrides, source


def conversations(file: Path, tokenizer: Any, count: int) -> list[dict[str, Any]]:
    """The first `count` Dolly examples that fit in 512 tokens, so that neither side truncates."""
    found: list[dict[str, Any]] = []
    for record in json.loads(file.read_bytes()):
        question = "\n\n".join(filter(None, [record["instruction"], record["context"]]))
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": record["response"]}]
        if len(found) < count and len(tokenizer.apply_chat_template(turns)["input_ids"]) <= 512:
            found.append({"prompt": turns[:1], "completion": turns[1:]})
    return found


@torch.no_grad()
def held_out_loss(model_name: Path | str, tokenizer: Any, examples: list[dict[str, Any]]) -> float:
    """Over replies and their end tokens, by stock transformers: one yardstick for all."""
    model, total, count = (
        AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32).to(DEVICE),
        0.0,
        0,
    )
    for example in examples:
        prompt = tokenizer.apply_chat_template(example["prompt"], add_generation_prompt=True)["input_ids"]
        reply = [*tokenizer.encode(example["completion"][0]["content"]), tokenizer.eos_token_id]
        ids, labels = (
            torch.tensor([start + reply], device=DEVICE) for start in (prompt, [-100] * len(prompt))
        )
        total, count = (
            total + model(input_ids=ids, labels=labels).loss.item() * len(reply),
            count + len(reply),
        )
    return total / count


def dolly(work: Path, arguments: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    examples = conversations(arguments.data / "dolly_train.json", tokenizer, arguments.examples)
    held_out = conversations(arguments.data / "dolly_test.json", tokenizer, arguments.examples // 2)
    file = work / "dolly.jsonl"
    file.write_text(
        "".join(json.dumps({"messages": each["prompt"] + each["completion"]}) + "\n" for each in examples)
    )
    overrides, source = one_epoch(
        work,
        # TRL's default schedule, so that the losses compare.
        ["mixture=file", f"mixture.sources.data.path={file}", "mixture.sources.data.holdout=0",
         "train.seq_len=512", f"train.batch_size={ROWS}", "train.schedule=linear", "train.warmup=0"],
    )  # fmt: skip
    console.say(f"{len(examples)} examples, {source.tokens} tokens, {source.rows} rows, {PRECISION}")
    if source.rows % ROWS:
        console.notice("the rows do not fill the last step, so mixtune sees some twice; change --examples.")
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for repeat in range(arguments.repeats):
        for name in [*(f"TRL {setting}" for setting in arguments.trl), "mixtune"]:
            if name == "mixtune":
                result, folder = run_mixtune(work, overrides)
                overhead = loading_seconds(folder) / result["seconds"] + result["tracking"]
                results["% of step time"]["loading and tracking"].append(100 * overhead)
                results["% of the matmul limit"][name].append(100 * result["flops"])
                model = folder.model
            else:
                (work / "peer.json").write_text(json.dumps(examples))
                job = {"trainer": "trl", "model": SMOL, "data": str(work / "peer.json"), **TRL[name[4:]]}
                result, model = run_peer(work, job) | {"tokens": source.tokens}, work / "peer"
            console.say(f"{name}: {json.dumps(result)}")
            results["real tokens a second"][name].append(result["tokens"] / result["seconds"])
            results["GB at the peak"][name].append(result["peak_gb"])
            if repeat == 0 and held_out and arguments.loss:
                results["held-out loss"][name].append(held_out_loss(model, tokenizer, held_out))
    if arguments.loss:
        results["held-out loss"]["untrained"].append(held_out_loss(SMOL, tokenizer, held_out))
    for unit, measured in results.items():
        report(f"Dolly at length 512, {SMOL}", measured, unit)
    console.say(f"\nMatmul limit: {matmul_rate(DEVICE, PRECISION) / 1e9:.0f} GFLOP/s")


def shakespeare(work: Path, arguments: argparse.Namespace) -> None:
    lines = (arguments.data / "tiny_shakespeare.txt").read_text().splitlines()
    lines = [line for line in lines if line.strip() and not line.strip().endswith(":")][: arguments.lines]
    (work / "lines.txt").write_text("\n".join(lines))
    (work / "peer.json").write_text(json.dumps(lines))
    precision = "fp16" if DEVICE.type == "cuda" else "fp32"  # bf16 ruins this model.
    overrides, source = one_epoch(
        work,
        ["experiment=dolly_shakespeare", "model=pythia_70m", "mixture.sources.plays.holdout=0",
         f"mixture.sources.plays.path={work / 'lines.txt'}"],
        precision,
    )  # fmt: skip
    # Both make one update from all the lines, and both recompute activations, as the recipe does.
    job = {
        "trainer": "stock",
        "model": PYTHIA,
        "precision": precision,
        "data": str(work / "peer.json"),
        "gradient_checkpointing": True,
    }
    job |= {"per_device_train_batch_size": 10, "gradient_accumulation_steps": -(-len(lines) // 10)}
    seconds = defaultdict(list)
    for _ in range(arguments.repeats):
        seconds["Trainer, padded to 256"].append(run_peer(work, job)["seconds"])
        seconds["mixtune"].append(
            run_mixtune(work, [*overrides, f"train.batch_size={source.rows}"])[0]["seconds"]
        )
    report(
        f"One epoch of {len(lines)} lines ({source.tokens} tokens), {PYTHIA}, {precision}", seconds, "seconds"
    )


MEMORY_CASES = [
    "model=smollm2_135m backend=single",
    "model=smollm2_135m backend=single adapter=lora",
    "model=smollm2_135m backend=fsdp backend.processes=2 train.activation_checkpointing=true",
    "model=pythia_70m train.precision=fp32 backend=ddp backend.processes=2",
    "model=pythia_70m train.precision=fp32 backend=deepspeed backend.stage=2 backend.processes=2",
    "model=pythia_70m train.precision=fp32 backend=deepspeed backend.stage=3 backend.processes=2",
]


def memory(work: Path, arguments: argparse.Namespace) -> None:
    """The run's estimate against rank 0's peak over two steps."""
    shared = ["task=train", "tracking=none", "mixture=file", "train.seq_len=256", "train.batch_size=2"]
    shared += [f"mixture.sources.data.path={arguments.data / 'tiny_shakespeare.txt'}", "train.steps=2"]
    shared += ["mixture.sources.data.holdout=0", f"cache_dir={work / 'cache'}"]
    for case in MEMORY_CASES:
        with tempfile.TemporaryDirectory(dir=work) as run:
            command = [sys.executable, "-m", "mixtune", *shared, *case.split(), f"hydra.run.dir={run}"]
            subprocess.run(command, cwd=work, check=True, capture_output=True)
            peak = RunFolder(run).metrics()[-1]["peak_memory_gb"]
            estimate = RunFolder(run).setup()["estimated_memory_gb"]
        console.say(
            f"{case}: estimated {estimate:.2f} GB, measured {peak:.2f} GB, {estimate / peak - 1:+.0%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["dolly", "shakespeare", "memory"])
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--examples", type=int, default=96)
    parser.add_argument("--lines", type=int, default=160)
    parser.add_argument(
        "--trl", nargs="*", choices=TRL, default=["defaults", "packed-eager"], help="TRL's settings"
    )
    parser.add_argument("--no-loss", dest="loss", action="store_false", help="skip the held-out loss")
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as work:
            {"dolly": dolly, "shakespeare": shakespeare, "memory": memory}[part](Path(work), arguments)


if __name__ == "__main__":
    main()
