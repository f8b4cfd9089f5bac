"""A rank's activation memory with and without `backend.context_parallel`: python benchmarks/shared_rows.py

It is rank 0's resident peak in a step on long rows, less that in a step on short ones.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from mixtune import console
from mixtune.runs.folder import RunFolder

SHORT = 16


def peaks(work: Path, length: int, sharers: int, overrides: list[str]) -> tuple[float, float]:
    """In GB, as measured and as estimated. Each row is one example."""
    draw, folder = random.Random(0), RunFolder(work / f"{length}-{sharers}")
    rows = [{"input_ids": draw.choices(range(100, 5000), k=length)} for _ in range(2)]
    (data := work / f"{length}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = ["task=train", "tracking=none", "mixture=file", f"mixture.sources.data.path={data}"]
    command += ["mixture.sources.data.holdout=0", f"train.seq_len={length}", "train.steps=1", "adapter=lora"]
    command += [f"train.batch_size={2 // sharers}", "backend=fsdp", "backend.processes=2"]
    command += [f"backend.context_parallel={sharers}", f"cache_dir={work}", f"hydra.run.dir={folder.path}"]
    subprocess.run([sys.executable, "-m", "mixtune", *command, *overrides], check=True, capture_output=True)
    return folder.metrics()[-1]["peak_memory_gb"], folder.summary()["estimated_memory_gb"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--length", type=int, default=8192)
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as work:
        short = peaks(Path(work), SHORT, 1, arguments.overrides)[0]
        for sharers in (1, 2):
            peak, estimate = peaks(Path(work), arguments.length, sharers, arguments.overrides)
            rows.append([sharers, *(f"{size:.2f}" for size in (peak - short, peak, estimate))])
    console.table(["ranks to a row", "activations, GB", "peak", "estimate"], rows)


if __name__ == "__main__":
    main()
