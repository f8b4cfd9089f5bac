"""python -m gpucheck [CASE ...]: check and measure mixtune on this machine, offline."""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from gpucheck import machine


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m gpucheck", description=__doc__)
    parser.add_argument("cases", nargs="*", help="names or patterns such as 'speed_*'; else all")
    parser.add_argument("--list", action="store_true", help="list the cases")
    parser.add_argument("--size", choices=["real", "toy"], help="of the models; else real if there is a GPU")
    parser.add_argument(
        "--out", type=Path, default=machine.ROOT / "outputs/gpu-check", help="the report's folder"
    )
    parser.add_argument("--budget", type=float, default=560, help="seconds for all cases (560)")
    parser.add_argument("--limit", type=float, help="seconds for one case; else its own limit")
    parser.add_argument("--jobs", type=int, help="checks that run side by side; else what fits")
    parser.add_argument("--wheels", type=Path, default=machine.ROOT / ".wheels", help="from make gpu-wheels")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gpucheck-") as scratch:
        wheels = machine.set_up(Path(scratch), arguments.wheels)
        if missing := machine.missing():
            parser.error(f"this Python lacks {', '.join(missing)}. Bring the wheels of `make gpu-wheels`.")
        from gpucheck import cases, processes, report, runner

        try:
            chosen = runner.choose(cases.CASES, arguments.cases)
        except ValueError as error:
            parser.error(str(error))
        if arguments.list:
            print("\n".join(f"{case.name:<16}{case.summary}" for case in chosen))
            return 0
        facts = processes.call("gpucheck.machine:describe") | {"wheels": wheels, "named": arguments.cases}
        toy = arguments.size == "toy" if arguments.size else not facts["gpus"]
        if not facts["gpus"] and not arguments.size and machine.has_driver():
            parser.error("this machine has a GPU driver, but torch sees no GPU. For the CPU, add --size toy.")
        if toy:
            os.environ["OMP_NUM_THREADS"] = "1"
        if facts["preloaded"]:
            machine.preload()
        facts["size"] = "toy" if toy else "real"
        print(report.headline(facts), flush=True)
        results = runner.Runner(
            Path(scratch),
            arguments.out.resolve(),
            facts,
            started + arguments.budget,
            arguments.limit,
            arguments.jobs or machine.jobs(facts),
        ).run(chosen)
    print(f"{report.tally(results)} The report is {arguments.out / 'report.md'}")
    return int(any(result["status"] not in ("passed", "skipped") for result in results))


if __name__ == "__main__":
    sys.exit(main())
