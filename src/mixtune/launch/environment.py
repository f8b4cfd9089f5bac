"""Variables that libraries read as they load, so they must be set before torch is imported."""

import os


def library_defaults() -> dict[str, str]:
    defaults = {"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}
    # torch would send some uncompiled matmuls to Triton, which fails on a machine without a C compiler.
    defaults["TORCH_DISABLE_NATIVE_JIT"] = "1"
    if "OMP_WAIT_POLICY" not in os.environ:
        # An idle OpenMP thread spins 300,000 times, for milliseconds, before it sleeps. Beside any other busy
        # process it then keeps the thread that it waits for off the CPU, and a step takes 25 times as long.
        # This still bridges the gap between two operations; benchmarks/contention.py measures both cases.
        defaults["GOMP_SPINCOUNT"] = "3000"
    return defaults
