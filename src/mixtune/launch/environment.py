"""Variables that libraries read as they load, so they must be set before torch is imported."""

import os


def library_defaults() -> dict[str, str]:
    defaults = {"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}
    if "OMP_WAIT_POLICY" not in os.environ:
        defaults["GOMP_SPINCOUNT"] = "1000"
    return defaults
