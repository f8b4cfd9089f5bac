"""Push an export to the Hugging Face hub."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError

from mixtune.errors import JobFailed, UserError

_WEIGHTS = (".safetensors", ".safetensors.index.json")


@contextmanager
def _asking(repository: str, failure: type[Exception], advice: str) -> Iterator[HfApi]:
    try:
        yield HfApi()
    except (UserError, JobFailed):
        raise
    except Exception as error:  # The hub's errors share no base: HTTP, transport, validation.
        raise failure(
            f"export.hub: cannot push to {repository}: {' '.join(str(error).split())[:300]} {advice}"
        ) from None


def check(repository: str, private: bool) -> None:
    """Before any work, and before anything is made there."""
    if not get_token():
        raise UserError(
            "export.hub needs a token that may write. Put it in the environment variable HF_TOKEN."
        )
    with _asking(repository, UserError, "Check HF_TOKEN.") as api, suppress(RepositoryNotFoundError):
        api.whoami()
        if private and not api.model_info(repository).private:
            raise UserError(f"export.hub: {repository} is public. To push to it, set export.private=false.")


def push(repository: str, private: bool, contents: Mapping[str, Path]) -> str:
    """In one commit, which is then compared with the files. Returns the repository's address."""
    with _asking(repository, JobFailed, "The export is whole on this machine.") as api:
        address = api.create_repo(repository, private=private, exist_ok=True)
        held = api.model_info(repository)
        if private and not held.private:
            raise JobFailed(f"export.hub: {repository} is public, so nothing was pushed.")
        added = [CommitOperationAdd(name, file) for name, file in contents.items()]
        # A loader would prefer an earlier model.safetensors to new shards.
        replaces = any(name.endswith(_WEIGHTS) for name in contents)
        stale = [
            CommitOperationDelete(each.rfilename)
            for each in held.siblings or ()
            if replaces and each.rfilename.endswith(_WEIGHTS) and "/" not in each.rfilename
            if each.rfilename not in contents
        ]
        commit = api.create_commit(repository, [*added, *stale], commit_message="Export from mixtune")
        stored = api.model_info(repository, revision=commit.oid, files_metadata=True).siblings or ()
    found = {each.rfilename: each for each in stored}
    for sent in added:
        there, upload = found.get(sent.path_in_repo), sent.upload_info
        if not there or there.size != upload.size or (there.lfs and there.lfs.sha256 != upload.sha256.hex()):
            raise JobFailed(f"export.hub: {repository} does not hold the {sent.path_in_repo} that was sent.")
    return str(address)
