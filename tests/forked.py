"""Run Python in a fork of one process that has the libraries loaded, which saves seconds each time."""

import atexit
import importlib.util
import inspect
import os
import runpy
import subprocess
import sys
import threading
from pathlib import Path

from mixtune.launch import forkserver

_MODULES = [
    *["mixtune.cli", "mixtune.tasks.job", "mixtune.experiments.sweep", "mixtune.tasks.report"],
    *["mixtune.tasks.ranks", "mixtune.training.backends.fsdp.backend", "mixtune.generation.native.core"],
    *["mixtune.tasks.preload:load_transformers", "peft", "pyarrow.compute"],
    # Most of the seconds that bitsandbytes takes to load, and peft loads it for every LoRA.
    *["torch._inductor.compile_fx", "torch._dynamo.repro.after_dynamo"],
]
if importlib.util.find_spec("mlflow"):  # The environment of the lowest versions has none.
    _MODULES += ["mixtune.tracking.mirror", "mlflow.store.tracking.sqlalchemy_store", "scipy.special"]
    _MODULES += ["mixtune.tasks.audit"]
_OPTIONS = {"cwd", "env", "stdin", "stdout", "stderr", "text", "encoding", "errors", "start_new_session"}
_environment = {}


def remember_environment():
    """Call it once the variables that all tests share are set."""
    _environment.update(os.environ)


def _with_tests(environment):
    path = [*filter(None, [environment.get("PYTHONPATH")]), str(Path(__file__).parent)]
    return {**environment, "PYTHONPATH": os.pathsep.join(path)}


def _server(name, environment):
    server = forkserver.server(name, environment)
    server.preload(_MODULES)
    return server


def popen(argv, **options):
    """`subprocess.Popen` for `python -m ...` or `python -c ...`, forked where that makes no difference."""
    environment = options["env"] = _with_tests(options.get("env") or os.environ)
    usual = _with_tests(_environment)
    ours, theirs = (forkserver.read_at_import(each).items() for each in (environment, usual))
    different = dict(ours ^ theirs)
    if options.keys() - _OPTIONS or not all(name.startswith("HF_") for name in different):
        return subprocess.Popen(argv, **options)
    server = _server("tests of the hub", environment) if different else _server("tests", usual)
    return _Forked(server, argv, **options)


class _Forked(subprocess.Popen):
    def __init__(self, server, argv, **options):
        self._server = server
        super().__init__(argv, **options)

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        ends = [given[name] for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")]
        streams = [own if end == -1 else end for own, end in enumerate((ends[0], ends[3], ends[5]))]
        environment = {name: str(value) for name, value in given["env"].items()}
        folder = os.path.abspath(given["cwd"] or ".")
        self._child = self._server.start(
            f"{__name__}:run", list(map(str, self.args[1:])), environment, streams, folder
        )
        self.pid = self._child.pid
        self._close_pipe_fds(*ends)

    def poll(self):
        self.returncode = self._child.poll()
        return self.returncode

    def wait(self, timeout=None):
        self._child.wait(timeout and max(timeout, 0))
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode


def run(flag, program, *arguments):
    """In the fork: what the interpreter does with its command line."""
    sys.argv = [flag, *arguments]
    sys.path.insert(0, os.getcwd())
    try:
        if flag == "-m":
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            exec(program, {"__name__": "__main__"})
    except SystemExit as exit:
        if isinstance(exit.code, int | None):
            return exit.code
        print(exit.code, file=sys.stderr)
        return 1
    finally:
        threading._shutdown()
        atexit._run_exitfuncs()
