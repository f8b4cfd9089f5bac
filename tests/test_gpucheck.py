"""`make gpu-check`, at toy size."""

import contextlib
import importlib.util
import json
import subprocess
import sys
import zipfile

import forked
import psutil
import pytest
from support import ROOT

pytestmark = pytest.mark.slow

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def check(out, *arguments, before=""):
    """Run it, after the code `before`. Returns its exit status and the report's cases."""
    code = f"import sys\nfrom gpucheck.__main__ import main\n{before}\nsys.exit(main())"
    options = ["--size", "toy", "--out", str(out), "--wheels", str(out / "wheels"), "--jobs", "1"]
    with forked.popen([sys.executable, "-c", code, *options, *arguments], cwd=ROOT, **PIPES) as process:
        output, _ = process.communicate(timeout=900)
    assert (out / "report.json").exists(), output
    cases = json.loads((out / "report.json").read_text())["cases"]
    return process.returncode, {case["name"]: case for case in cases}


def test_every_case_passes(tmp_path):
    status, cases = check(tmp_path)
    report = (tmp_path / "report.md").read_text()
    assert status == 0 and {case["status"] for case in cases.values()} <= {"passed", "skipped"}, report
    assert all(case["comparisons"] or case["speeds"] for case in cases.values() if case["status"] == "passed")
    assert "only when named" in cases["slurm"]["reason"]
    assert "chunked loss" in cases["bf16"]["fast_paths"][0]
    assert any("continuing after step" in notice for notice in cases["resume"]["notices"])
    for name in ("speed_full", "speed_lora"):
        timed = [each for each in cases[name]["speeds"] if each.get("tokens_per_second")]
        assert len(timed) == 2 + bool(importlib.util.find_spec("trl")), report
        assert timed[0]["estimated_memory_gb"] > 0 and timed[0]["peak_memory_gb"] > 0


FAULTS = """
import math, os, subprocess, time
from gpucheck import cases
from gpucheck.procedures import check_training

def run_on(bench, change):
    # mixtune gets changed examples, and the reference the true ones.
    write = bench.write
    bench.write = lambda name, examples: write(name, change(examples))
    check_training(bench, bench.architecture("Qwen3-0.6B"), precision="bf16")

@cases.case()
def x_leak(bench):
    run_on(bench, lambda all: [{key: a[key] + b[key] for key in a} for a, b in zip(all[::2], all[1::2])])

@cases.case(seconds=1)
def x_hang(bench):
    helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
    bench.record(helper=helper.pid)
    time.sleep(600)

@cases.case()
def x_crash(bench):
    print("last words", flush=True)
    os._exit(3)

@cases.case()
def x_nan(bench):
    bench.compare([{"name": "loss", "error": math.nan, "stock": 0, "limit": 1, "fault": 2}], "it is wrong")

@cases.case()
def x_blind(bench):
    bench.compare([{"name": "loss", "error": 0, "stock": 0, "limit": 1, "fault": 0.5}], "it is wrong")

@cases.case()
def x_wheel(bench):
    import carried
    bench.record(value=carried.VALUE)
"""


def test_faults_are_caught_and_cost_only_their_own_case(tmp_path):
    (tmp_path / "wheels").mkdir()
    for name, value in (("carried-1-py3-none-any", 1), ("carried-2-cp27-cp27m-win32", 2)):
        with zipfile.ZipFile(tmp_path / f"wheels/{name}.whl", "w") as wheel:
            wheel.writestr("carried.py", f"VALUE = {value}")
    status, cases = check(tmp_path, "x_*", before=FAULTS)
    assert status == 1
    assert {
        name: (case["status"], case.get("reason", "").partition(":")[0]) for name, case in cases.items()
    } == {
        "x_leak": ("failed", "over the limit"),
        "x_hang": ("timed out", "it was stopped"),
        "x_crash": ("failed", "it ended with status 3"),
        "x_nan": ("failed", "over the limit"),
        "x_blind": ("failed", "the limits are too wide to show that it is wrong"),
        "x_wheel": ("passed", ""),
    }
    assert "gradients" in cases["x_leak"]["reason"]
    assert cases["x_crash"]["log_end"] == ["last words"] and cases["x_wheel"]["value"] == 1
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(cases["x_hang"]["helper"]).status() == psutil.STATUS_ZOMBIE


def test_cases_beyond_the_budget_do_not_count_as_passed(tmp_path):
    status, cases = check(tmp_path, "bf16", "--budget", "0")
    assert (status, cases["bf16"]["status"]) == (1, "not run")
