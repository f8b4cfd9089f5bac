"""Run the stand-in for AWS until it is interrupted."""

import argparse
import contextlib
import sys
import threading

from mixtune import console
from mixtune.errors import UserError
from mixtune.imports import require_extra


def main() -> None:
    parser = argparse.ArgumentParser(description="Stand in for S3 and SageMaker Batch Transform on loopback.")
    parser.add_argument("--port", type=int, default=5055)
    parser.add_argument("--python", default=sys.executable, help="the interpreter that plays the container")
    arguments = parser.parse_args()
    try:
        require_extra("standin", "the stand-in")
    except UserError as error:
        sys.exit(f"error: {error}")
    from mixtune.inference.targets.sagemaker.standin.service import StandIn

    with StandIn(arguments.port, arguments.python) as standin, contextlib.suppress(KeyboardInterrupt):
        console.say(
            f"Standing in for AWS at {standin.url}. In another terminal:\n\n"
            "export AWS_ACCESS_KEY_ID=testing AWS_SECRET_ACCESS_KEY=testing\n"
            f"mixtune task=infer {' '.join(standin.overrides())} inference.poll_seconds=1"
        )
        threading.Event().wait()


main()
