"""Batch inference beside stock `generate`: the same model, prompts, precision (fp32) and greedy decoding."""

import argparse
import contextlib
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from harness import DATA, compare
from transformers import AutoTokenizer

from mixtune import console
from mixtune.config.schema import Config
from mixtune.generation.native.core import load_model
from mixtune.inference import predictions
from mixtune.inference.entries import read_entries
from mixtune.inference.targets.local import target as local
from mixtune.inference.work import Work
from mixtune.models import locate
from mixtune.runs.folder import RunFolder
from mixtune.tasks import infer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = (
    "You are a sentiment classifier. Read the sentence from a movie review and decide how its author feels "
    "about the movie. Answer with exactly one word: Positive or Negative."
)


def reviews(arguments, **inference):
    data = {
        "path": str(arguments.data / "imdb_labelled.txt"),
        "columns": ["review", "label"],
        "label": "label",
    }
    data |= {"values": {"label": {0: "Negative", 1: "Positive"}}, "encoding": "cp1252"}
    data |= {"system": SYSTEM, "prompt": "{review}", "max_examples": arguments.prompts or 200}
    return configure(data=data, max_new_tokens=8, **inference)


def questions(arguments):
    """Raw prompts with only the end of the chat template, so that they share no prefix."""
    prompt = "{question}<|im_end|>\n<|im_start|>assistant\n"
    data = {"path": str(arguments.data / "gsm8k_test.jsonl"), "prompt": prompt, "raw": True}
    return configure(data=data | {"max_examples": arguments.prompts or 64}, max_new_tokens=128)


def configure(**inference):
    inference = {"precision": "fp32", **inference, "data": inference["data"] | {"shuffle": False}}
    return Config.from_dict({"task": "infer", "model": {"name": MODEL}, "inference": inference})


def outputs_in(folder):
    return [
        json.loads(line)["output"] for line in (folder.path / "predictions.jsonl").read_bytes().splitlines()
    ]


class Contest:
    """Each contender is timed from text to text, with the model and the tokenizer already loaded."""

    def __init__(self, config):
        self.config = config
        self.found = locate.find(MODEL, None, "model.name")
        self.model = load_model(MODEL, "fp32", DEVICE)
        local.tune_allocator(self.model)  # As a worker does. `generate` gains from it too.
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        self.our_tokenizer = Work(config.inference, config.model, config.seed, self.found, None).tokenizer
        self.chats = [entry.prompt for entry in read_entries(config.inference.data)]
        self.outputs = {}
        self._generate(self.chats[:2], 2)  # Touches the weights once for everybody.

    def _generate(self, chats, max_new_tokens):
        if isinstance(chats[0], str):
            inputs = self.tokenizer(chats, padding=True, return_tensors="pt")
        else:
            inputs = self.tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, padding=True, return_tensors="pt"
            )
        ids = self.model.generate(**inputs.to(DEVICE), max_new_tokens=max_new_tokens, do_sample=False)
        return self.tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    def stock(self, size):
        def timed():
            start, outputs = time.perf_counter(), []
            for first in range(0, len(self.chats), size):
                outputs += self._generate(
                    self.chats[first : first + size], self.config.inference.max_new_tokens
                )
            self.outputs[f"generate, batches of {size}"] = outputs
            return time.perf_counter() - start

        return timed

    @contextlib.contextmanager
    def vllm(self, python, mode):
        """In a process of its own, which has started and answered two prompts before it is timed."""
        environment = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        environment |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "ERROR"}
        peer, limit = Path(__file__).with_name("inference_peer.py"), self.config.inference.max_new_tokens
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            [python, peer, MODEL, str(limit), mode], env=environment | dict(os.environ), **pipes
        ) as process:

            def timed(chats=self.chats):
                print(json.dumps(chats), file=process.stdin, flush=True)
                answer = next(line for line in process.stdout if line.startswith("result "))
                seconds, self.outputs[f"vLLM, {mode}"] = json.loads(answer.removeprefix("result "))
                return seconds

            timed(self.chats[:2])
            yield timed

    def ours(self):
        """With all that the job adds: reading the file, the ledger, the engine's trial, scoring."""
        with tempfile.TemporaryDirectory() as scratch:
            folder, start = RunFolder(scratch), time.perf_counter()
            with infer.job(self.config, folder).open_ledger(self.config.model, self.found) as ledger:
                work = Work(self.config.inference, self.config.model, self.config.seed, self.found, ledger)
                work.tokenizer = self.our_tokenizer
                local.answer(work, self.model)
                predictions.write(ledger, self.config.inference, folder.path / "predictions.jsonl")
            seconds = time.perf_counter() - start
            self.outputs["mixtune local"] = outputs_in(folder)
        return seconds


def against_generate(title, config, sizes, arguments, vllm=None):
    contest = Contest(config)
    contenders = {
        f"generate, batches of {size}": contest.stock(size) for size in arguments.batch_sizes or sizes
    }
    with contextlib.ExitStack() as running:
        for mode in ("eager", "compiled") if vllm else ():
            contenders[f"vLLM, {mode}"] = running.enter_context(contest.vllm(vllm, mode))
        medians = compare(title, {"mixtune local": contest.ours, **contenders}, "seconds", arguments.repeats)
    for name in contenders:
        console.say(f"{name} takes {medians[name] / medians['mixtune local']:.2f} times as long")
    lengths = [len(ids) for ids in contest.tokenizer(contest.outputs["mixtune local"])["input_ids"]]
    console.say(f"An output has {sum(lengths) / len(lengths):.1f} tokens on average")
    return contest.outputs


def on_the_standin(arguments):
    from mixtune.inference.targets.sagemaker.standin.service import BUCKET, ROLE, StandIn

    os.environ.update(
        AWS_ACCESS_KEY_ID="testing", AWS_SECRET_ACCESS_KEY="testing", AWS_EC2_METADATA_DISABLED="true"
    )
    outputs, requests = {}, {}
    with StandIn() as standin:
        where = {"endpoint_url": standin.url, "region": "us-east-1", "s3_uri": f"s3://{BUCKET}", "role": ROLE}

        def run(config):
            with tempfile.TemporaryDirectory() as scratch:
                infer.job(config, RunFolder(scratch)).run()
                return outputs_in(RunFolder(scratch))

        def sending(name, size):
            def timed():
                start, before = time.perf_counter(), standin.invocations
                outputs[name] = run(
                    reviews(arguments, kind="sagemaker", records_per_request=size, poll_seconds=0.5, **where)
                )
                requests[name] = standin.invocations - before
                return time.perf_counter() - start

            return timed

        # One record first, so that no contender pays for the model's upload.
        first = reviews(arguments, kind="sagemaker", poll_seconds=0.5, **where)
        first.inference.data.max_examples = 1
        run(first)
        sizes = {f"{size} per request": size for size in arguments.records_per_request}
        contenders = {name: sending(name, size) for name, size in sizes.items()}
        compare("SageMaker stand-in, with the container's start", contenders, "seconds", arguments.repeats)
    console.table(["", "requests"], requests.items())
    return outputs


def agreement(outputs, reference):
    for name, texts in outputs.items():
        if name != reference:
            equal = sum(map(str.__eq__, texts, outputs[reference]))
            console.say(f"{name}: {equal} of {len(texts)} outputs equal those of '{reference}'")


def main():
    parts = ["short", "standin", "long"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=f"any of {', '.join(parts)}; else all")
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--prompts", type=int, help="else 200, or 64 for `long`")
    parser.add_argument(
        "--batch-sizes", type=int, nargs="+", help="of `generate`; the first is the reference"
    )
    parser.add_argument("--vllm", metavar="PYTHON", help="one that has vLLM, which then joins `long`")
    parser.add_argument("--records-per-request", type=int, nargs="+", default=[64, 1])
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {', '.join(unknown)}")
    short = {}
    if "short" in arguments.parts:
        short |= against_generate(
            "Reviews under one system prompt", reviews(arguments), [1, 16, 32, 64], arguments
        )
    if "standin" in arguments.parts:
        short |= on_the_standin(arguments)
    long = {}
    if "long" in arguments.parts:
        long = against_generate(
            "Long outputs, no shared prefix", questions(arguments), [32, 64], arguments, arguments.vllm
        )
    for outputs in filter(None, [short, long]):
        agreement(outputs, min(outputs, key=lambda name: not name.startswith("generate")))


if __name__ == "__main__":
    main()
