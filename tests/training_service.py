"""SageMaker's training service on loopback. A job is AWS's own toolkit, which cannot see the user's files."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
from botocore.validate import validate_parameters
from support import absent

from mixtune.inference.targets.sagemaker.standin.service import Refused, StandIn
from mixtune.launch import aws

TOOLKITS = Path(sys.prefix, "sagemaker-toolkits")
# The container's own view of the disk. What follows the first argument runs with that folder empty.
_HIDING = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"']


class TrainingService(StandIn):
    def __init__(self, users_folder, machines):
        if not TOOLKITS.is_dir():
            absent(TOOLKITS)
        if subprocess.run([*_HIDING, users_folder, "true"]).returncode:
            absent("a mount namespace")
        super().__init__()
        self._hidden, self._machines = users_folder, machines
        self.container, self.starts, self._is_reclaimed = None, 0, False

    def __exit__(self, *error):
        self._kill()
        super().__exit__(*error)

    def call(self, operation, request):
        validate_parameters(request, aws._service().operation_model(operation).input_shape)
        assert not aws.violations(operation, request, "launcher")
        name = request["TrainingJobName"]
        if operation == "CreateTrainingJob":
            self.jobs[name] = request | {"TrainingJobStatus": "InProgress", "SecondaryStatus": "Training"}
            threading.Thread(target=self._train, args=(self.jobs[name],), daemon=True).start()
            return {"TrainingJobArn": name}
        if name not in self.jobs:
            raise Refused("ValidationException", "Requested resource not found.")
        return dict(self.jobs[name])

    def reclaim(self):
        """As for a spot instance: SIGTERM to the container's first process, and then its end."""
        self._is_reclaimed = True
        self._kill()

    def _kill(self):
        if self.container and self.container.poll() is None:
            processes = psutil.Process(self.container.pid).children(recursive=True)
            self.container.send_signal(signal.SIGTERM)
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def _train(self, job):
        self.starts += 1
        base = self._machines / str(self.starts)
        for folder in ("input/config", "input/data", "output/data", "model", "tmp", "home"):
            (base / folder).mkdir(parents=True)
        hosts = {"current_host": "localhost", "hosts": ["localhost"], "network_interface_name": "lo"}
        configs = {"hyperparameters": job["HyperParameters"], "inputdataconfig": {}, "resourceconfig": hosts}
        for name, values in configs.items():
            (base / f"input/config/{name}.json").write_text(json.dumps(values))
        env = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "PATH", "OMP_"))}
        env |= {"SAGEMAKER_BASE_DIR": base, "S3_ENDPOINT_URL": self.url, "PYTHONPATH": TOOLKITS}
        env |= {
            "TMPDIR": base / "tmp",
            "HOME": base / "home",
            "PIP_NO_INDEX": "1",
            "PIP_CONFIG_FILE": os.devnull,
        }
        with (base / "log").open("w") as log:
            self.container = subprocess.Popen(
                [*_HIDING, self._hidden, sys.executable, TOOLKITS / "bin/train"],
                env=env,
                cwd=base,
                stdout=log,
                stderr=log,
            )
        status = self.container.wait()
        shutil.rmtree(base / "tmp", ignore_errors=True)
        if self._is_reclaimed:
            self._is_reclaimed = False
            return self._train(job)
        ended = "Failed" if status else "Completed"
        job |= {"FailureReason": (base / "log").read_text()[-1024:]} if status else {}
        job |= {"TrainingJobStatus": ended, "SecondaryStatus": ended}
