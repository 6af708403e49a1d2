"""Python processes that start at once, because they are forked from a server that has imported the large libraries.

Each has its own arguments, folder, environment, process group and random seeds, and exits as any process does. It still
imports Lightning and our package itself, since they read the environment when they are imported.
"""

import atexit
import gc
import importlib
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle

LIBRARIES = ("torch", "torchvision", "torchmetrics", "kornia", "timm")


class Process:
    """As much of `subprocess.Popen` as the tests use. `arguments` are `-m MODULE ...`, `-c CODE ...` or `FILE ...`."""

    def __init__(self, arguments, cwd, environment):
        self.args, self.returncode, self._outputs = arguments, None, []
        server = _server()
        server.send(("start", (arguments, cwd, environment)))
        for _ in ("stdout", "stderr"):
            ours, theirs = os.pipe()
            send_handle(server, theirs, None)
            os.close(theirs)
            self._outputs.append(os.fdopen(ours))
        self.pid = server.recv()

    def communicate(self, timeout):
        pool = ThreadPoolExecutor()
        texts = pool.map(lambda output: output.read(), self._outputs, timeout=timeout)
        pool.shutdown(wait=False)
        stdout, stderr = texts
        self._wait()
        return stdout, stderr

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._wait()
        for output in self._outputs:
            output.close()

    def _wait(self):
        if self.returncode is None:
            _server().send(("wait", self.pid))
            self.returncode = _server().recv()


@cache
def _server():
    ours, theirs = Pipe()
    with theirs:
        arguments = [sys.executable, __file__, str(theirs.fileno())]
        # Its forks inherit what Python has noted about its streams, so these must be pipes too.
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(arguments, pass_fds=[theirs.fileno()], **streams)
    atexit.register(lambda: (process.kill(), process.communicate()))
    return ours


def _serve(client):
    """Answer the client for as long as it lives. This returns only in a forked process, with what it is to run."""
    while True:
        try:
            action, subject = client.recv()
        except EOFError:
            sys.exit()
        if action == "wait":
            client.send(os.waitstatus_to_exitcode(os.waitpid(subject, 0)[1]))
            continue
        outputs = [recv_handle(client), recv_handle(client)]
        if (pid := os.fork()) == 0:
            os.setsid()
            os.dup2(outputs[0], 1)
            os.dup2(outputs[1], 2)
        for output in outputs:
            os.close(output)
        if pid == 0:
            client.close()
            return subject
        client.send(pid)


def _run(arguments, cwd, environment):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    sys.path[:1] = [cwd, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    match arguments:
        case ["-m", module, *rest]:
            sys.argv[1:] = rest
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv[:] = ["-c", *rest]
            exec(code, {"__name__": "__main__"})
        case [file, *_]:
            sys.argv[:] = arguments
            runpy.run_path(file, run_name="__main__")


if __name__ == "__main__":
    sys.path[0] = ""  # not this folder, whose data/ and nn/ could pass for libraries
    # On busy cores, gloo's threads keep pushing each other aside, which doubles the cost of a small collective.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # under which a waking thread waits its turn
    gc.disable()
    for library in LIBRARIES:
        importlib.import_module(library)
    gc.freeze()
    gc.enable()
    _run(*_serve(Connection(int(sys.argv[1]))))
