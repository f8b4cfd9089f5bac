"""A sweep of eight toy jobs beside one job: python benchmarks/startup.py [fp32 train run help]

Each side is the real command from start to exit, on the sample mixture, with MLflow on. The token cache and
MLflow's database exist already, since making them would lengthen the one job as much as all eight.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import compare
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import mixtune
from mixtune import console

JOBS = 8
PARTS = {
    "fp32": ("Training for 20 steps in fp32", ["task=train", "train.precision=fp32"]),
    "train": ("Training for 20 steps in the device's own precision", ["task=train"]),
    "run": ("The same, and scoring 48 records before and after", ["inference.max_new_tokens=4"]),
}


def write_toy_model(folder: Path) -> None:
    """A random Llama of two layers, with a tokenizer that has seen the sample."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=512, special_tokens=["<end>"], initial_alphabet=alphabet, show_progress=False
    )
    sample = Path(mixtune.__file__).with_name("sample")
    tokenizer.train([str(sample / name) for name in ("logbook.txt", "tickets.csv")], trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=512, bos_token_id=0, eos_token_id=0, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def seconds(work: Path, arguments: list[str], status: int = 0) -> float:
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
    command = [sys.executable, "-m", "mixtune", *arguments]
    start = time.perf_counter()
    done = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return time.perf_counter() - start


def sweep(work: Path, part: str, repeats: int) -> None:
    title, overrides = PARTS[part]
    job = [f"model.name={work / 'model'}", f"cache_dir={work / 'cache'}", "train.steps=20", *overrides]
    seeds = f"seed={','.join(map(str, range(JOBS)))}"
    seconds(work, job)
    contenders = {"one job": job, f"{JOBS} jobs": ["-m", *job, seeds]}
    one, many = compare(
        title,
        {name: lambda each=each: seconds(work, each) for name, each in contenders.items()},
        "seconds",
        repeats,
    ).values()
    console.say(
        f"{JOBS} jobs take {many / one:.2f} times one; one more adds {(many - one) / (JOBS - 1):.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*PARTS, "help"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        write_toy_model(work / "model")
        for part in arguments.parts:
            if part == "help":
                quick = {
                    "--help": lambda: seconds(work, ["--help"]),
                    "a wrong key": lambda: seconds(work, ["train.lrr=1"], status=2),
                }
                compare("Commands that run no job", quick, "seconds", arguments.repeats)
            else:
                sweep(work, part, arguments.repeats)


if __name__ == "__main__":
    main()
