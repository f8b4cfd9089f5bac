"""Push an export to the Hugging Face hub."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError

from mixtune.errors import JobFailed, UserError

_WEIGHTS = (".safetensors", ".safetensors.index.json")


@contextmanager
def _hub_api(repository: str, failure: type[Exception], advice: str) -> Iterator[HfApi]:
    try:
        yield HfApi()
    except (UserError, JobFailed):
        raise
    except Exception as error:  # The hub's errors share no base: HTTP, transport, validation.
        raise failure(
            f"export.hub: cannot push to {repository}: {' '.join(str(error).split())[:300]} {advice}"
        ) from None


def check(repository: str, private: bool) -> None:
    """Check the token and the repository's visibility, before any work."""
    if not get_token():
        raise UserError(
            "export.hub needs a token that may write. Put it in the environment variable HF_TOKEN."
        )
    with _hub_api(repository, UserError, "Check HF_TOKEN.") as api, suppress(RepositoryNotFoundError):
        api.whoami()
        if private and not api.model_info(repository).private:
            raise UserError(f"export.hub: {repository} is public. To push to it, set export.private=false.")


def push(repository: str, private: bool, contents: Mapping[str, Path]) -> str:
    """Push in one commit, then verify the uploaded files. Returns the repository's URL."""
    with _hub_api(repository, JobFailed, "The export is whole on this machine.") as api:
        address = api.create_repo(repository, private=private, exist_ok=True)
        info = api.model_info(repository)
        if private and not info.private:
            raise JobFailed(f"export.hub: {repository} is public, so nothing was pushed.")
        added = [CommitOperationAdd(name, file) for name, file in contents.items()]
        # A loader would prefer an earlier model.safetensors to new shards.
        replaces = any(name.endswith(_WEIGHTS) for name in contents)
        existing = [file.rfilename for file in info.siblings or ()] if replaces else []
        old = [name for name in existing if name.endswith(_WEIGHTS) and "/" not in name]
        stale = [CommitOperationDelete(name) for name in old if name not in contents]
        commit = api.create_commit(repository, [*added, *stale], commit_message="Export from mixtune")
        stored = api.model_info(repository, revision=commit.oid, files_metadata=True).siblings or ()
    remote = {file.rfilename: file for file in stored}
    for sent in added:
        entry, upload = remote.get(sent.path_in_repo), sent.upload_info
        if not entry or entry.size != upload.size or (entry.lfs and entry.lfs.sha256 != upload.sha256.hex()):
            raise JobFailed(f"export.hub: {repository} does not hold the {sent.path_in_repo} that was sent.")
    return str(address)
