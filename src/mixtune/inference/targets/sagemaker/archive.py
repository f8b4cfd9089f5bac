"""The model.tar.gz that SageMaker unpacks into the container."""

import dataclasses
import hashlib
import io
import json
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from mixtune import console
from mixtune.imports import hide_deepspeed
from mixtune.inference.targets.local import target as local
from mixtune.inference.targets.sagemaker import SageMakerInference
from mixtune.inference.work import Work
from mixtune.launch import aws
from mixtune.launch.local import run_ranks
from mixtune.models import locate

_ENTRY = b"from mixtune.generation.native.handler import model_fn, transform_fn\n"
_SELFTEST = "mixtune_selftest.json"
# The part of mixtune that runs in the container. A contract in pyproject.toml keeps it closed.
_SHIPPED = (
    "generation/native/*.py",
    "models/adapters.py",
    "models/attention.py",
    "models/hub_kernels.py",
    "models/products.py",
    "models/rope.py",
    "models/selftest.py",
    "models/wrappers.py",
)


def _code(work: Work[SageMakerInference]) -> dict[str, bytes]:
    """Our handler. It has no requirements.txt, since installing at every start often fails jobs."""
    if work.inference.container != "handler":
        return {}
    package = Path(console.__file__).parent
    names = [path.relative_to(package) for pattern in _SHIPPED for path in sorted(package.glob(pattern))]
    code = {f"code/mixtune/{folder / '__init__.py'}": b"" for name in names for folder in name.parents}
    return {
        "code/inference.py": _ENTRY,
        **code,
        **{f"code/mixtune/{name}": (package / name).read_bytes() for name in names},
    }


def uri(work: Work[SageMakerInference]) -> str:
    """Named by content, so that an unchanged model is uploaded once."""
    merged_in = _is_rewritten(work) and work.inference.precision
    digest = hashlib.sha256(json.dumps([work.info.identity, merged_in, work.model.tokenizer.name]).encode())
    for name, content in _code(work).items():
        digest.update(name.encode() + content)
    bucket, prefix = aws.location(work.inference)
    return f"s3://{bucket}/{prefix}models/{digest.hexdigest()[:32]}.tar.gz"


def _is_rewritten(work: Work[SageMakerInference]) -> bool:
    """Stock servers take no adapter, and the job may not reach the hub for its base. The handler's image
    has no kernels for quantised weights."""
    is_quantised = work.info.stored_as and work.info.stored_as in locate.READABLE
    return bool(work.info.adapter or (is_quantised and work.inference.container == "handler"))


@dataclasses.dataclass
class _Job:
    work: Work
    folder: Path


def prepare(job: _Job) -> None:
    """In a child process: write the weights if they need to be, and a self-test."""
    import torch

    from mixtune.export import hf
    from mixtune.models import load, precision

    hide_deepspeed()
    work, folder = job.work, job.folder
    if test := local.selftest_of(work, make=True):
        test.write(folder)
    if _is_rewritten(work):
        model = load.load(local.spec_of(work), 0)[0]
        hf.cast(model, precision.DTYPES.get(work.inference.precision, torch.float32))
        hf.save_model(model, model.generation_config, folder, work.info)
        hf.copy(hf.PROCESSOR_FILES, work.info.weights, work.info.commit, folder)


def build(work: Work[SageMakerInference], path: Path) -> None:
    info, is_rewritten = work.info, _is_rewritten(work)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        members = [] if is_rewritten else locate.model_files(locate.download(info.weights, info.commit))
        is_tested = work.inference.container != "handler" or any(file.name == _SELFTEST for file in members)
        if is_rewritten or not is_tested:
            run_ranks(f"{__name__}:prepare", _Job(work, Path(scratch)), use_gpus=False)
        if is_rewritten or work.model.tokenizer.name:
            work.tokenizer.save(Path(scratch))
        members += locate.model_files(Path(scratch))
        # Weights hardly compress, and trying would take minutes. The hub's cache holds links.
        with tarfile.open(path, "w:gz", compresslevel=0, dereference=True) as archive:
            for name, member in {member.name: member for member in members}.items():
                archive.add(member, name, filter=_readable)
            for name, content in _code(work).items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))


def _readable(info: tarfile.TarInfo) -> tarfile.TarInfo:
    # The container's user is not the one who saved the weights.
    info.mode, info.uid, info.gid, info.uname, info.gname = 0o644, 0, 0, "", ""
    return info


def upload(work: Work[SageMakerInference], s3: Any) -> None:
    bucket, key = aws.split_uri(uri(work))
    if aws.exists(s3, bucket, key):
        return
    # In the run folder, as the system's temporary folder is often small.
    with tempfile.TemporaryDirectory(".partial", ".archive.", work.ledger.path.parents[1]) as scratch:
        path = Path(scratch) / "model.tar.gz"
        build(work, path)
        with console.progress("uploading the model", path.stat().st_size, "B", unit_scale=True) as bar:
            s3.upload_file(str(path), bucket, key, Callback=bar.update)
