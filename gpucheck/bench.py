"""What a case works with: a folder, mixtune's command, and a record of what it finds."""

import json
import math
import sys
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from packaging.version import Version

from gpucheck import processes, shapes
from gpucheck.processes import Failed
from mixtune import files


class Skipped(Exception):
    """This machine cannot run the case."""


class Bench:
    RESULT = "result.json"

    def __init__(self, folder: Path, facts: dict[str, Any]) -> None:
        self.folder, self.run = folder, folder / "run"
        self.gpus: list[dict[str, Any]] = facts["gpus"]
        self.versions: dict[str, str] = facts["versions"]
        self.named: list[str] = facts["named"]
        self.toy = facts["size"] == "toy"
        self.device = "cuda" if self.gpus else "cpu"
        self.precision = "bf16" if all(gpu["bf16"] for gpu in self.gpus) else "fp16"
        self._result: dict[str, Any] = {"comparisons": [], "speeds": []}

    def need_memory(self, gb: int) -> None:
        if not self.toy and self.gpus and self.gpus[0]["memory_gb"] < gb:
            raise Skipped(f"it needs a GPU of {gb} GB")

    def need(self, library: str, least: str = "0") -> None:
        found = self.versions.get(library) or self.versions.get(f"{library}-cpu")
        if not found or Version(found) < Version(least):
            raise Skipped(f"it needs {library}" + f" {least}" * (least != "0"))

    def all_ranks(self) -> int:
        """One for each GPU, or two on a CPU."""
        if len(self.gpus) == 1:
            raise Skipped("it needs several GPUs")
        return len(self.gpus) or 2

    def architecture(self, name: str, **changes: Any) -> dict[str, Any]:
        """The config of a model in `shapes.MODELS`. At toy size only its family is kept."""
        real = shapes.MODELS[name] | changes
        return shapes.toy(real) if self.toy else real

    def model(self, architecture: dict[str, Any], lora: bool = False, kind: str = "causal") -> Path:
        """Save a random model and its tokenizer. With `lora`, the result is a random adapter of it."""
        arguments = (architecture, self.folder, self.device, lora, kind)
        return Path(processes.call("gpucheck.stock:save_model", *arguments))

    def write(self, name: str, records: list[dict[str, Any]]) -> Path:
        (self.folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return self.folder / name

    def start(self, *overrides: str) -> BaseProcess:
        """The real command, on the case's run folder."""
        argv = ["mixtune", "tracking=none", "tokenization.fast_engine=false"]
        argv += [f"cache_dir={self.folder / 'cache'}", f"hydra.run.dir={self.run}"]
        print("$", *argv, *overrides, flush=True)

        def command() -> None:
            from mixtune.cli import main

            sys.argv = [*argv, *overrides]
            main()

        return processes.start(command)

    def mixtune(self, *overrides: str) -> None:
        self.finish(self.start(*overrides))

    def finish(self, process: BaseProcess, status: int = 0) -> None:
        processes.wait(process)
        if process.exitcode != status:
            raise Failed(f"mixtune ended with status {process.exitcode}, not {status}")

    def wait_for_step(self, process: BaseProcess, step: int) -> None:
        def reached() -> bool:
            return len(self.steps()) >= step

        processes.wait(process, reached)
        if not reached():
            raise Failed(f"mixtune ended with status {process.exitcode} before step {step}")

    def steps(self) -> list[dict[str, Any]]:
        """The metrics of the steps so far."""
        with suppress(FileNotFoundError):
            *whole, _ = (self.run / "metrics.jsonl").read_bytes().split(b"\n")
            return [record for record in map(json.loads, whole) if record["step"]]
        return []

    def setup(self) -> dict[str, Any]:
        """What summary.json says of the backend and memory, but also of a run that has not finished."""
        setup = json.loads((self.run / "training.json").read_bytes())["setup"]
        self.record(setup=setup)
        return setup

    def compare(self, comparisons: list[dict[str, Any]], fault: str) -> None:
        """Each has a `name`, mixtune's `error`, its `limit`, and the error that the `fault` would give."""
        self._result["comparisons"] += comparisons
        self.record(fault=fault)

    def speed(self, contender: str, **figures: Any) -> None:
        self._result["speeds"].append({"contender": contender, **figures})
        self.record()

    def record(self, **fields: Any) -> None:
        """At once, so that it outlasts a hang."""
        self._result |= fields
        files.write_text(self.folder / self.RESULT, json.dumps(_finite(self._result)))

    def conclude(self) -> None:
        comparisons = self._result["comparisons"]
        if over := [each["name"] for each in comparisons if not each["error"] <= each["limit"] < math.inf]:
            raise Failed(f"over the limit: {', '.join(over)}")
        if comparisons and not any(each["fault"] > each["limit"] for each in comparisons):
            raise Failed(f"the limits are too wide to show that {self._result['fault']}")
        self.record(status="passed")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become text."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_finite(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
