import functools
import gc
import os
import runpy
import signal

import checkpoint_layouts
import forked
import llama_cpp
import pytest
from objective_runs import TINY_READERS, make_tiny_reader
from support import ROOT, SHARED, TINY_ARCHITECTURES, Command, absent, make_tiny_model

from mixtune.launch.forkserver import library_defaults

# Tests talk to loopback only.
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_SECRET_ACCESS_KEY="testing",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    RAY_USAGE_STATS_ENABLED="0",
)
# Tests run side by side, and spinning threads would only slow each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.update(library_defaults() | dict(os.environ))
_STARTUP = ROOT / "tests/startup"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_STARTUP)]))
runpy.run_path(_STARTUP / "sitecustomize.py")
forked.remember_environment()
# A background job starts with SIGINT ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no worker is left alone with one at the end."""
    slowest = ("test_launchers.py", "test_backends.py", "test_sweep.py", "test_gpucheck.py", "test_search.py")
    slowest += ("test_slurm.py",)  # It often waits, and early in CI the tests of vLLM use that time.
    items.sort(key=lambda item: item.path.name not in slowest)


def pytest_collection_finish():
    """The libraries are loaded now, and no later collection of garbage need walk them."""
    gc.freeze()


@pytest.fixture(scope="session")
def llama_server():
    if not llama_cpp.SERVER:
        absent("llama-server")
    return llama_cpp.served


@pytest.fixture(scope="session")
def shared_data():
    """Real public data, where it lies beside the checkout."""
    if not SHARED.is_dir():
        absent(SHARED)
    return SHARED


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """A function from an architecture's name to the folder of a tiny random model and its tokenizer."""
    root = tmp_path_factory.mktemp("models")

    def folder(architecture):
        if not (root / architecture).exists():
            if architecture in TINY_READERS:
                make_tiny_reader(root / architecture, architecture)
            else:
                make_tiny_model(root / architecture, architecture, **TINY_ARCHITECTURES[architecture])
        return root / architecture

    return folder


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A function from a name in `checkpoint_layouts.LAYOUTS` to its folder."""
    root = tmp_path_factory.mktemp("published")
    return functools.cache(lambda name: checkpoint_layouts.write(name, root / name))


@pytest.fixture(scope="session")
def tiny_model(tiny_models):
    return tiny_models("llama")


@pytest.fixture(scope="session")
def shared_store(tmp_path_factory):
    """One MLflow database for most tests, as making one takes seconds."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def mixtune(tmp_path, tiny_model, shared_store):
    """The real command, run in `tmp_path` on the tiny model."""
    return Command(tmp_path, tiny_model, shared_store)


@pytest.fixture
def s3(monkeypatch):
    """A client of a moto server, which s3:// URLs now lead to."""
    import boto3
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    s3fs.S3FileSystem.clear_instance_cache()
    yield boto3.client("s3")
    server.stop()
    s3fs.S3FileSystem.clear_instance_cache()
