"""Each job as a SageMaker training job. The other modules here need the `aws` extra.

`submit` sends the `request`, and follows the job. `container` runs in it.
Both move the run folder with `mirror`.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mixtune.config.aws import Account
from mixtune.config.ranks import Launcher, Parcel, job_key
from mixtune.errors import UserError
from mixtune.imports import require_extra

INSIDE = "MIXTUNE_IN_SAGEMAKER_JOB"
STATE = "sagemaker.json"  # In the run folder, on the user's side, while a job has that.


@dataclass
class SageMakerLauncher(Account, Launcher):
    instance_type: str = job_key("ml.g5.xlarge", "The machine.")
    instance_count: int = job_key(1, "Only 1 is served.", minimum=1)
    spot: bool = job_key(False, "Use a spot instance, which may be stopped and started again.")
    max_hours: float = job_key(
        24.0, "The longest that it may run. A spot job may wait as long again.", above=0
    )
    volume_gb: int = job_key(200, "The instance's disk, unless it has one of its own.", minimum=1)
    image: str | None = job_key(None, "The image's URI; else AWS's own for PyTorch.")
    include: list[str] = job_key([], "Further files and folders that your code reads.", path=True)
    requirements: list[str] = job_key([], "Further packages to install there, as pip reads them.")
    variables: list[str] = job_key([], "Environment variables that the job gets from here, such as HF_TOKEN.")
    request: dict[str, Any] = job_key(
        {}, "Further fields of CreateTrainingJob, such as `VpcConfig` or `Tags`."
    )
    dry_run: bool = job_key(False, "Print the script or the request, and send nothing.")

    def check(self, where: str) -> None:
        self.check_account_keys(where)
        if self.instance_count > 1:
            raise UserError(
                f"{where}.instance_count: a run's ranks need a common disk, which SageMaker's instances "
                "lack. Choose one with more GPUs, such as ml.p5.48xlarge, or use launcher=slurm on HyperPod."
            )

    def check_config(self, config: Any) -> None:
        if "://" not in (config.train.checkpoint_uri or "://"):
            raise UserError("under launcher=sagemaker, train.checkpoint_uri must be on S3, or unset.")

    def check_environment(self) -> None:
        require_extra("aws", "launcher=sagemaker")

    @property
    def takes_jobs(self) -> bool:
        return INSIDE not in os.environ

    def run_job(self, target: str, job: Any, parcel: Parcel) -> bool:
        inputs, requirements = (
            [*parcel.inputs, *map(Path, self.include)],
            parcel.requirements + self.requirements,
        )
        return self.implementation("submit").run(
            self, target, job, parcel._replace(inputs=inputs, requirements=requirements)
        )

    def run_ranks(self, target: str, job: Any, processes: int | None, scratch: Path) -> Any:
        return Launcher.of().run_ranks(target, job, processes, scratch)
