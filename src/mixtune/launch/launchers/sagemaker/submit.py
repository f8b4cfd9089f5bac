"""Start a training job or attach to it, follow it, and bring its run folder back."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from botocore.exceptions import ClientError

from mixtune import console, files
from mixtune.config.ranks import Parcel
from mixtune.errors import JobFailed, LostSight, UserError
from mixtune.launch import aws, jobs
from mixtune.launch.launchers.sagemaker import STATE, SageMakerLauncher, mirror, request
from mixtune.launch.launchers.sagemaker.mirror import Mirror


def run(launcher: SageMakerLauncher, target: str, job: Any, parcel: Parcel) -> bool:
    fresh, stored = aws.new_job(launcher, "launcher", parcel.folder.name), parcel.folder / STATE
    creation = request.create(launcher, fresh)
    if launcher.dry_run:
        amount = _amount(_inputs(parcel) | _own(parcel.folder))
        console.say(
            "\n  ".join([f"Dry run. {amount} would be sent:", *map(str, [*parcel.inputs, parcel.folder])])
        )
        console.say(f"\nCreateTrainingJob\n{json.dumps(creation, indent=2)}")
        return False
    aws.check_account(launcher, "launcher")
    earlier = files.read_json(stored) if stored.exists() else None
    training = _Job(earlier or fresh, parcel)
    try:
        if earlier and (earlier.get("is_made") or training.exists()):
            if earlier["identity"] != parcel.identity:
                raise UserError(
                    f"{parcel.folder} belongs to the SageMaker job {training.name}, of another command. Run "
                    "that command to fetch its result, or choose another hydra.run.dir."
                )
            console.say(f"Attaching to the SageMaker job {training.name}.")
        else:
            if earlier:
                training.remove_files()
            training = _Job(fresh, parcel)
            training.start(launcher, creation, {"target": target, "payload": jobs.encode(job)})
        training.finish(launcher.poll_seconds)
    except aws.ERRORS as error:
        raise (LostSight if stored.exists() else JobFailed)(f"a call to AWS failed: {error}") from None
    finally:
        if stored.exists():
            console.notice(training.whereabouts())
    return True


def _inputs(parcel: Parcel) -> dict[str, Path]:
    if missing := [path for path in parcel.inputs if not path.exists()]:
        raise UserError(f"launcher=sagemaker cannot send {missing[0]}, as there is no such file.")
    found = (file for path in parcel.inputs for file in (mirror.walk(path) if path.is_dir() else [path]))
    return {str(file.relative_to("/")): file for file in found if not file.is_relative_to(parcel.folder)}


def _own(folder: Path) -> dict[str, Path]:
    return {str(path.relative_to(folder)): path for path in mirror.walk(folder) if path.name != STATE}


def _amount(paths: dict[str, Path]) -> str:
    return f"{len(paths):,} file(s) of {sum(path.stat().st_size for path in paths.values()) / 2**30:.2f} GB"


class _Job:
    def __init__(self, state: dict[str, Any], parcel: Parcel) -> None:
        self._state = state = dict(state, format_version=state.get("format_version", mirror.FORMAT_VERSION))
        files.check_version(state, mirror.FORMAT_VERSION, parcel.folder / STATE)
        self._parcel, self._folder = parcel, parcel.folder
        self.name, self._store = state["name"], Mirror.of(state)
        self._sagemaker = aws.client("sagemaker", state["region"], state["endpoint_url"])

    def _describe(self) -> dict[str, Any]:
        return self._sagemaker.describe_training_job(TrainingJobName=self.name)

    def exists(self) -> bool:
        try:
            return bool(self._describe())
        except ClientError as error:
            if aws.is_unknown(error):
                return False
            raise

    def whereabouts(self) -> str:
        return (
            f"the SageMaker job {self.name} may still be running.\n"
            f"To attach to it: {self._state['command']}\n"
            f"To stop it: aws sagemaker stop-training-job --region {self._state['region']} "
            f"--training-job-name {self.name}"
        )

    def start(self, launcher: SageMakerLauncher, creation: dict[str, Any], call: dict[str, Any]) -> None:
        store, state, parcel = self._store, self._state, self._parcel
        if unset := [name for name in launcher.variables if name not in os.environ]:
            raise UserError(f"launcher.variables names {unset[0]}, which is not set here.")
        inputs, own = _inputs(parcel), _own(parcel.folder)
        console.say(f"Sending {_amount(inputs | own)} to {launcher.s3_uri}, unless they are there.")
        shared = Mirror.of(state, f"{aws.location(launcher)[1]}inputs")
        sent = call | {"inputs": shared.upload(inputs, may_be_there=True), "inputs_prefix": shared.prefix}
        sent |= {"folder": str(parcel.folder), "cwd": os.getcwd(), "python_path": parcel.python_path}
        sent |= {
            "seconds": launcher.poll_seconds,
            "variables": {x: os.environ[x] for x in launcher.variables},
        }
        bodies = {
            request.CODE: request.code(state, parcel.requirements),
            jobs.FILE: json.dumps(sent).encode(),
        }
        self._note(
            identity=parcel.identity, command=parcel.command, sent={x: mirror.stamp(own[x]) for x in own}
        )
        try:
            store.commit(store.upload(own), {})
            for name, body in bodies.items():
                store.s3.put_object(Bucket=store.bucket, Key=f"{state['prefix']}/{name}", Body=body)
            aws.create(self._sagemaker.create_training_job, creation)
        except aws.ERRORS:
            if not self.exists():  # A call whose answer was lost may still have made it.
                self.remove_files()
            raise
        self._note(is_made=True)
        console.say(f"Started the SageMaker job {self.name}. Leaving does not stop it.")

    def _note(self, **facts: Any) -> None:
        self._state |= facts
        files.write_json(self._folder / STATE, self._state)

    def _follow(self, seconds: float) -> tuple[dict[str, Any], dict[str, Any]]:
        """Print its log until it ends. Returns its description and its last index."""
        store, status, shown = self._store, None, self._state["sent"].get(mirror.LOG, [0])[0]
        show = console.relay()
        # In this order, so that the last index is read after the job's end.
        for job, index in aws.polled(self.name, lambda: (self._describe(), store.index()), seconds):
            if status != (status := job.get("SecondaryStatus")):
                console.notice(f"the job is {status}.")
            if (facts := index["files"].get(mirror.LOG)) and facts[0] > shown:
                with suppress(*aws.ERRORS):  # A newer one may have taken its place.
                    key = store.key(mirror.LOG, facts)
                    new = store.s3.get_object(Bucket=store.bucket, Key=key, Range=f"bytes={shown}-")["Body"]
                    show(new.read())
                    shown = facts[0]
            if job["TrainingJobStatus"] in aws.ENDED:
                break
        return job, index

    def finish(self, seconds: float) -> None:
        (job, index), sent = self._follow(seconds), self._state["sent"]
        # What the job has not changed stays as it is here, where it may have been edited.
        changed = {name: facts for name, facts in index["files"].items() if facts != sent.get(name)}
        self._store.download(changed, self._folder)
        for name in sent.keys() - index["files"].keys():  # Such as an old checkpoint.
            (self._folder / name).unlink(missing_ok=True)
            with suppress(OSError):
                os.removedirs((self._folder / name).parent)
        self.remove_files()
        if (outcome := index["outcome"]) and outcome["kind"] not in ("done", "interrupted"):
            jobs.raise_failure(outcome, 0)
        if not outcome or outcome["kind"] != "done":
            why = ": ".join(filter(None, [job.get("SecondaryStatus"), job.get("FailureReason")]))
            raise JobFailed(
                f"the SageMaker job {self.name} ended early ({why}). {self._folder} has what it had saved, "
                "and the same command goes on from there."
            )

    def remove_files(self) -> None:
        """The inputs stay, for the next job."""
        store, prefix = self._store, f"{self._state['prefix']}/"
        try:
            aws.delete_under(store.s3, store.bucket, prefix)
        except aws.ERRORS as error:
            console.notice(f"s3://{store.bucket}/{prefix} was left behind, and has the job's config: {error}")
        (self._folder / STATE).unlink(missing_ok=True)
