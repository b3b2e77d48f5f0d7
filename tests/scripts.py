"""`python ...` and `torchrun ...` for tests, in processes that are forked with the heavy imports already done.

    python("-m", "zoo", "list").stdout
    torchrun("examples/sandwich.py", "--flag", nproc=2).stdout

Use `subprocess` only to test a cold start itself: what an import loads, or what happens as the interpreter exits.
"""

import os
import runpy
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from subprocess import CompletedProcess

from tests.ranks import CONTEXT, ROOT


def _main(words, cwd, environment, logs):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for number, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), number)
    import torch

    torch.set_num_threads(1)
    sys.path[:0] = environment.get("PYTHONPATH", "").split(os.pathsep)
    if words[0] == "-m":
        sys.argv[:], sys.path[:0] = words[1:], [str(cwd)]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    elif words[0] == "-c":
        sys.argv[:], sys.path[:0] = ["-c", *words[2:]], [str(cwd)]
        exec(words[1], {"__name__": "__main__"})
    else:
        sys.argv[:], sys.path[:0] = words, [str(Path(words[0]).resolve().parent)]
        runpy.run_path(words[0], run_name="__main__")


def _run(words, environments, cwd=ROOT, env=None, timeout=200, check=True):
    words = [str(word) for word in words]
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        processes = [
            CONTEXT.Process(target=_main, args=(words, cwd, os.environ | own | (env or {}), (out.name, err.name)))
            for own in environments
        ]
        for process in processes:
            process.start()
        running, code, deadline = {process.sentinel: process for process in processes}, 0, time.monotonic() + timeout
        try:
            while running and (ended := wait(list(running), max(0, deadline - time.monotonic()))):
                (process := running.pop(ended[0])).join()
                if process.exitcode and not code:
                    code, deadline = process.exitcode, min(deadline, time.monotonic() + 3)  # The others may be stuck.
        finally:
            for process in running.values():  # As torchrun ends them: they may have a last word.
                process.terminate()
            for process in running.values():
                process.join(5)
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.join()
        done = CompletedProcess(words, code, out.read(), err.read())
    assert code or not running, f"still running after {timeout} s:\n{done.stdout}\n{done.stderr}"
    assert not (check and code), f"exit code {code}:\n{done.stdout}\n{done.stderr}"
    return done


def python(*words, **options):
    """Runs a script, `-m MODULE` or `-c CODE`, and returns a `CompletedProcess` that holds text.

    Options: `cwd` (the project's root), `env` (variables to add), `timeout`, and `check=False` to allow a failure.
    """
    return _run(words, [{}], **options)


def torchrun(*words, nproc=2, **options):
    """As `python`, on `nproc` ranks with torchrun's environment. The exit code is that of the first rank to fail."""
    with socket.socket() as held:  # Bound but not listening: rank 0 may take the port, and nobody is handed it.
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(held.getsockname()[1]), "OMP_NUM_THREADS": "1"}
        shared |= {"WORLD_SIZE": str(nproc), "LOCAL_WORLD_SIZE": str(nproc)}
        return _run(words, [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(nproc)], **options)
