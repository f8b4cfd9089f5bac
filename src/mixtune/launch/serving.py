"""The fork server's own side. It imports modules and forks, and never runs a job or touches a device."""

import ctypes
import gc
import json
import os
import pkgutil
import signal
import socket
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

from mixtune import console

_MAX_DESCRIPTORS = 16
_CUDA_ERROR_NOT_INITIALIZED = 3
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def command(control: socket.socket, preloads: bool = True) -> list[str]:
    # -P: a file in the user's folder must not shadow a library.
    code = f"import socket, {__name__} as it; it.serve(socket.socket(fileno={control.fileno()}), {preloads})"
    return [sys.executable, "-P", "-c", code]


def set_name(name: str) -> None:
    """The name that `top` shows, of up to 15 characters. A forked process keeps its parent's command line."""
    with suppress(OSError):
        Path("/proc/self/comm").write_text(name)


def has_started_gpu_driver() -> bool:
    """Whether CUDA or ROCm has been initialised in this process. Its forks could then use no GPU."""
    with suppress(OSError):
        # The driver itself is asked, as torch knows only of its own calls. This does not load or start it.
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED:
            return True
    return any(os.path.realpath(file) == "/dev/kfd" for file in Path("/proc/self/fd").glob("*"))


def _preload(modules: Iterable[str]) -> str | None:
    """Import each module, or call each "module:function". Returns why forking is now unsafe, if it is."""
    # Otherwise `torch.cuda.is_available()`, which libraries call as they load, initialises CUDA.
    os.environ[_NVML_CHECK] = "1"
    gc.disable()  # Imports make millions of objects and almost no garbage.
    try:
        for module in modules:
            if callable(target := pkgutil.resolve_name(module if ":" in module else f"{module}:")):
                target()
            if has_started_gpu_driver():
                return f"loading {module} starts the GPU driver"
    except Exception as error:
        return f"loading {module} failed ({error!r})"
    finally:
        os.environ.pop(_NVML_CHECK, None)
        gc.freeze()  # A child's collections would walk these objects, and so copy their pages.
        gc.enable()
    return None


def serve(control: socket.socket, preloads: bool = True) -> NoReturn:
    """Answer requests until `control` closes."""
    try:
        _serve(control, preloads)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)  # As a copy of the command, it must never return into the command's code.


def _serve(control: socket.socket, preloads: bool) -> None:
    set_name("mixtune-server")
    if not sys.flags.safe_path and sys.path[0] == os.getcwd():
        del sys.path[0]  # What -P does.
    # Slurm signals every process of a job, and this one must stay to tell how its children ended.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda number, frame: None)
    first_environment = dict(os.environ)
    children: dict[int, Connection] = {}
    while True:
        if woken in wait([control, woken]):
            woken.recv(4096)
            _report_ended(children)
            continue
        message, descriptors, _, _ = socket.recv_fds(control, 1, _MAX_DESCRIPTORS)
        if not message:
            return
        news, request = Connection(descriptors.pop(0)), {}
        with suppress(EOFError, OSError):  # The sender was interrupted.
            request = json.loads(news.recv_bytes())
        if "target" in request:
            sys.stdout.flush()
            if not (pid := os.fork()):
                signal.set_wakeup_fd(-1)
                for inherited in (control, woken, wake):
                    inherited.close()
                for others_news in children.values():
                    others_news.close()
                _run_child(request, descriptors, news, first_environment)
            children[pid] = news
        else:
            news.close()
        for descriptor in descriptors:
            os.close(descriptor)
        if preloads and "preload" in request and (problem := _preload(request["preload"])):
            console.notice(f"each process imports the libraries for itself, which is slower: {problem}.")
            control.set_inheritable(True)
            os.execve(sys.executable, command(control, preloads=False), first_environment)


def _report_ended(children: dict[int, Connection]) -> None:
    for pid in list(children):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            with children.pop(pid) as news, suppress(ConnectionError):
                news.send_bytes(b"%d" % os.waitstatus_to_exitcode(status))


def _run_child(
    request: dict[str, Any], descriptors: list[int], news: Connection, stale: Iterable[str]
) -> NoReturn:
    """Take on all that a new process would have been given, and run the request's target."""
    status = 1
    try:
        os.setsid()
        for number in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with news:
            try:
                news.send_bytes(b"%d" % os.getpid())
            except ConnectionError:  # Whoever asked has given up waiting.
                os._exit(1)
        for stream, descriptor in enumerate(descriptors[:3]):
            os.dup2(descriptor, stream)
            os.close(descriptor)
        for descriptor in descriptors[3:]:
            os.set_inheritable(descriptor, False)
        sys.stdout.reconfigure(line_buffering=os.isatty(1))  # type: ignore[union-attr]
        for name in stale:  # What libraries set as they loaded stays.
            os.environ.pop(name, None)
        os.environ.update(request["environment"])
        os.chdir(request["folder"])
        # Python's own generator does this by itself.
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()
        status = pkgutil.resolve_name(request["target"])(*request["arguments"], *descriptors[3:]) or 0
        sys.stdout.flush()
        sys.stderr.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        # An orderly exit takes a second, and could wait for ever on a collective whose other ranks failed.
        os._exit(status)
