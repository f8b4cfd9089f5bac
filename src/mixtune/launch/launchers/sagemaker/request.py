"""The request for a training job, and the code that AWS's training toolkit installs and starts in it."""

import io
import json
import re
import tarfile
from importlib import metadata
from pathlib import Path
from typing import Any

from mixtune.config import keys
from mixtune.config.compose import CONF, PACKAGE
from mixtune.errors import UserError
from mixtune.launch import aws
from mixtune.launch.launchers.sagemaker import SageMakerLauncher

CODE = "code.tar.gz"
_PROGRAM = "start.py"
# By whether the instance has a GPU. As sagemaker-core 2.27 lists them.
_IMAGES = {True: "pytorch:2.13-cu133-amzn2023-sagemaker", False: "pytorch:2.13-cpu-amzn2023-sagemaker"}
# vLLM would replace the image's torch, so it has to be asked for.
_NOT_THERE = ("dev", "vllm", "standin", "optuna", "joblib", "ray", "tensorboard", "wandb", "sagemaker-mlflow")


def create(launcher: SageMakerLauncher, state: dict[str, Any]) -> dict[str, Any]:
    """It has nothing of the config, as all who may describe jobs can read it."""
    uri, seconds = f"s3://{state['bucket']}/{state['prefix']}", round(3600 * launcher.max_hours)
    has_gpu = launcher.instance_type.startswith(("ml.g", "ml.p"))
    if not (image := launcher.image or aws.image(_IMAGES[has_gpu], state["region"])):
        raise UserError(
            f"mixtune knows no image in {state['region']}. Set launcher.image to one with PyTorch."
        )
    given = {"sagemaker_program": _PROGRAM, "sagemaker_submit_directory": f"{uri}/{CODE}"}
    given["sagemaker_region"] = state["region"]
    request = {
        "TrainingJobName": state["name"],
        "RoleArn": launcher.role,
        "AlgorithmSpecification": {"TrainingImage": image, "TrainingInputMode": "File"},
        "HyperParameters": {name: json.dumps(value) for name, value in given.items()},
        "OutputDataConfig": {"S3OutputPath": f"{uri}/output"},
        "ResourceConfig": {
            "InstanceType": launcher.instance_type,
            "InstanceCount": 1,
            "VolumeSizeInGB": launcher.volume_gb,
        },
        "EnableManagedSpotTraining": launcher.spot,
        "StoppingCondition": {"MaxRuntimeInSeconds": seconds}
        | ({"MaxWaitTimeInSeconds": 2 * seconds} if launcher.spot else {}),
    }
    request = keys.merge(request, launcher.request)
    if problems := aws.violations("CreateTrainingJob", request, "launcher"):
        raise UserError("\n".join(problems))
    return request


def requirements() -> list[str]:
    """This machine's versions of mixtune's libraries, with the extras that it has. torch is the image's."""
    lines = []
    for line in metadata.requires("mixtune") or ():
        wanted, _, marker = line.partition(";")
        name = re.split(r"[^\w.-]", wanted)[0]
        if not any(f"'{extra}'" in marker.replace('"', "'") for extra in _NOT_THERE):
            for installed in list(metadata.distributions(name=name))[:1]:
                pinned = re.split(r"[<>=!~]", wanted)[0] + f"=={installed.version.partition('+')[0]}"
                lines.append(wanted if name == "torch" else pinned)
    return sorted(set(lines))


def code(state: dict[str, Any], further: list[str]) -> bytes:
    """This very mixtune, as the archive of a `sagemaker_submit_directory`."""
    written = {
        _PROGRAM: f"from {__package__}.container import main\n\nmain({state!r})\n",
        "requirements.txt": "".join(f"{line}\n" for line in requirements() + further),
    }
    with io.BytesIO() as packed:
        with tarfile.open(fileobj=packed, mode="w:gz", dereference=True) as archive:
            for root, name in {PACKAGE: "mixtune", CONF: "mixtune/conf"}.items():
                for path in sorted(root.rglob("*")):
                    if path.is_file() and "__pycache__" not in path.parts:
                        archive.add(path, str(Path(name, path.relative_to(root))))
            for name, text in written.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(text.encode())
                archive.addfile(entry, io.BytesIO(text.encode()))
        return packed.getvalue()
