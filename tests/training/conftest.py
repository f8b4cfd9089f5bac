import functools

import pytest
from support import Command
from training_runs import SETTINGS, write_mixture


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    return [*write_mixture(tmp_path_factory.mktemp("mixture")), *SETTINGS]


@pytest.fixture(scope="session")
def reference(tmp_path_factory, settings, tiny_model, shared_store):
    """A function from overrides to the folder of an unbroken one-process run with them."""

    @functools.cache
    def run(*overrides):
        folder = tmp_path_factory.mktemp("reference")
        Command(folder, tiny_model, shared_store)(
            *settings, *overrides, "backend=single", "hydra.run.dir=run"
        )
        return folder / "run"

    return run
