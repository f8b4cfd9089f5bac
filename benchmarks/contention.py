"""Speed on a CPU beside one other busy process: python benchmarks/contention.py [training inference]

Run it on an idle machine. Each setting has a process of its own, and they take turns, so that a machine whose
speed wanders treats them alike.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
from harness import DATA, compare

from mixtune import console
from mixtune.launch import stop
from mixtune.launch.forkserver import library_defaults
from mixtune.runs.folder import MetricsTail, RunFolder

STOCK_SPINS = "300000"  # libgomp's own default.
TIMED_STEPS = 2
Turn = Callable[[], float]


@contextmanager
def running(command: list, **options) -> Iterator[subprocess.Popen]:
    with subprocess.Popen([sys.executable, *command], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def training(environment: dict[str, str], arguments: argparse.Namespace) -> Iterator[Turn]:
    """The real command, whose rank is suspended between its turns. A turn gives tokens a second."""
    with tempfile.TemporaryDirectory() as work:
        command = ["-m", "mixtune", "task=train", "tracking=none", "mixture=file", "backend=single"]
        command += [f"mixture.sources.data.path={arguments.data / 'tiny_shakespeare.txt'}"]
        command += ["mixture.sources.data.holdout=0", "train.seq_len=512", "train.batch_size=1"]
        command += [f"cache_dir={work}/cache", f"hydra.run.dir={work}/run"]
        log, tail = Path(work, "log"), MetricsTail(RunFolder(f"{work}/run").metrics_file)
        with log.open("w") as file, running(command, env=environment, stdout=file, stderr=file) as process:

            def steps(count: int) -> list[dict]:
                found: list[dict] = []
                while len(found) < count:
                    assert process.poll() is None, log.read_text()
                    time.sleep(0.05)
                    found += [record for record in tail.read() if record["step"]]
                return found

            def turn() -> float:
                tail.read()
                rank.resume()
                timed = steps(1 + TIMED_STEPS)[1:]  # The first was under way when it was suspended.
                rank.suspend()
                seconds = sum(step["tokens"] / step["tokens_per_second"] for step in timed)
                return sum(step["tokens"] for step in timed) / seconds

            steps(1)
            (rank,) = (each for each in psutil.Process(process.pid).children(True) if "-rank" in each.name())
            rank.suspend()
            try:
                yield turn
            finally:
                rank.kill()


@contextmanager
def inference(environment: dict[str, str], arguments: argparse.Namespace) -> Iterator[Turn]:
    """The engine with a rank's environment and the model loaded. A turn gives records a second."""
    command = [__file__, "--answer", "--data", arguments.data]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with running(command, env=environment, **pipes) as process:

        def turn() -> float:
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        turn()
        yield turn


def answer(data: Path) -> None:
    os.environ.update(library_defaults() | dict(os.environ))
    from inference import Contest, questions

    config = questions(argparse.Namespace(data=data, prompts=4))
    config.inference.max_new_tokens = 16
    contest = Contest(config)
    for _ in sys.stdin:
        print(len(contest.chats) / contest.ours(), flush=True)


def beside_a_busy_process(turn: Turn) -> Turn:
    def timed() -> float:
        with running(["-c", "while True: pass"]):
            return turn()

    return timed


def measure(part: str, arguments: argparse.Namespace) -> None:
    start, unit = {"training": (training, "tokens a second"), "inference": (inference, "records a second")}[
        part
    ]
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    plain |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"}
    settings = {"OpenMP's default": plain | {"GOMP_SPINCOUNT": STOCK_SPINS}, "mixtune": plain}
    settings |= {f"{spins} spins": plain | {"GOMP_SPINCOUNT": spins} for spins in arguments.spins}
    with ExitStack() as stack:
        contenders = {}
        for name, environment in settings.items():
            contenders[f"{name}, alone"] = turn = stack.enter_context(start(environment, arguments))
            if name != "OpenMP's default":  # A turn would take minutes. --spins 300000 shows it.
                contenders[f"{name}, beside a busy process"] = beside_a_busy_process(turn)
        medians = compare(f"SmolLM2-135M, {part}", contenders, unit, arguments.repeats)
    (first, stock), *others = medians.items()
    for name, speed in others:
        console.say(f"{name}: {speed / stock:.0%} of {first}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["training", "inference"])
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--spins", nargs="*", default=[], help="other values of GOMP_SPINCOUNT to try")
    parser.add_argument("--answer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.answer:
        return answer(arguments.data)
    stop.install()  # So that SIGTERM too leaves no busy or suspended process behind.
    for part in arguments.parts:
        measure(part, arguments)


if __name__ == "__main__":
    main()
