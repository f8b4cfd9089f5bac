"""Host memory and checkpoint pauses with a random model of a billion parameters.

It needs 20 GB of memory and 30 of disk.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import torch
import transformers

from mixtune import console

# TinyLlama, less two layers.
SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 20, "vocab_size": 49152}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 4}
COMMON = "task=train tracking=none mixture=file mixture.sources.data.holdout=0 train.precision=fp32"
COMMON += " train.seq_len=256 train.batch_size=2 train.micro_batch_size=1 train.activation_checkpointing=true"
FSDP = "backend=fsdp backend.processes=2"


def prepare(work):
    config = transformers.LlamaConfig(**SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(work / "base")
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(
        work / "base"
    )
    draw = random.Random(0)
    rows = ({"input_ids": draw.choices(range(20, 49152), k=256)} for _ in range(32))
    (work / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    console.say(f"The model has {model.num_parameters():,} parameters.")


def watch(work, overrides, until=None):
    """Each rank's peak resident memory in GB, and when each step ended. It is killed after step `until`."""
    shutil.rmtree(work / "run", ignore_errors=True)
    paths = [f"model.name={work}/base", f"mixture.sources.data.path={work}/data.jsonl", "cache_dir=cache"]
    command = [
        sys.executable,
        "-m",
        "mixtune",
        *COMMON.split(),
        *overrides.split(),
        *paths,
        "hydra.run.dir=run",
    ]
    os.sync()
    process, peaks, ends = psutil.Popen(command, cwd=work, stdout=subprocess.DEVNULL), {}, {}
    ranks, looked = {}, 0
    while process.poll() is None and until not in ends:
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            if time.monotonic() - looked > 1:
                ranks, looked = {each.name(): each for each in process.children(True)}, time.monotonic()
            for name in (name for name in ranks if name.startswith("mixtune-rank")):
                status = Path(f"/proc/{ranks[name].pid}/status").read_text()
                peaks[name] = int(status.split("VmHWM:")[1].split()[0]) / 2**20
        with contextlib.suppress(OSError):
            ends.setdefault((work / "run/metrics.jsonl").read_bytes().count(b"\n") - 1, time.monotonic())
        time.sleep(0.05)
    if until in ends:
        process.kill()
        psutil.wait_procs([process, *ranks.values()], 30)
    elif process.returncode:
        raise SystemExit(f"mixtune {overrides} failed")
    return [peaks[name] for name in sorted(peaks)], ends


def memory(work):
    lora, qlora = "train.steps=1 adapter=lora", "train.steps=1 adapter=lora model.quantize=nf4"
    cases = [("LoRA", lora), ("QLoRA", qlora)]
    cases += [(f"{name} under FSDP", f"{overrides} {FSDP}") for name, overrides in cases]
    for name, overrides in cases:
        start, peaks = time.monotonic(), watch(work, overrides)[0]
        listed = " and ".join(f"{peak:.2f}" for peak in peaks)
        console.say(f"{name}: {listed} GB from load to export, in {time.monotonic() - start:.0f} s")


def pause(work):
    """For three checkpoints: the gap before the next step, and what the next two take beyond usual ones."""
    ends = watch(work, "train.steps=100 train.checkpoint_every=3 train.keep_last=1", 11)[1]
    lines = [json.loads(line) for line in (work / "run/metrics.jsonl").read_text().splitlines()]
    took = {step: ends[step] - ends[step - 1] for step in range(2, 12)}
    usual = median(took[step] for step in (2, 3, 6, 9))
    console.say(f"Steps of {', '.join(f'{each:.1f}' for each in took.values())} s")
    for step in (4, 7, 10):
        gap = took[step] - lines[step]["tokens"] / lines[step]["tokens_per_second"]
        cost = took[step] + took[step + 1] - 2 * usual
        console.say(f"  the checkpoint before step {step}: a gap of {gap:.1f} s, and {cost:.1f} s in all")


def main():
    parts = {"memory": memory, "pause": pause}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        prepare(Path(work))
        for part in arguments.parts:
            parts[part](Path(work))


if __name__ == "__main__":
    main()
