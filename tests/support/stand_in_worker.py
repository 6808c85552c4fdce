"""A child of `verify` that does what each kernel's name says, and needs no PyTorch."""

import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection
from types import ModuleType


def _modules():
    """These alone: their packages take seconds to import."""
    [folder] = find_spec("torch_cutlass").submodule_search_locations
    for name, path in (("torch_cutlass", folder), ("torch_cutlass.testing", f"{folder}/testing")):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [path]
    return [import_module(f"torch_cutlass.testing.{name}") for name in ("pool", "results")]


def serve(descriptor):
    """It gives its process id as the build."""
    (pool, results), build = _modules(), str(os.getpid())
    with Connection(descriptor) as parent, suppress(EOFError):
        while True:
            _, kernel = parent.recv()
            deed = kernel.split()[0]
            if deed == "exits-early":
                sys.exit(5)
            parent.send(pool.Step("the first case", build))
            parent.send(pool.Step("the second case", build))
            if deed == "interrupts":
                # As a terminal does.
                os.kill(os.getpid(), signal.SIGINT)
                os.kill(os.getppid(), signal.SIGINT)
            if deed in ("hangs", "interrupts"):
                parent.send(pool.Step("hanging", build))
                signal.pause()
            if deed == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            faults = {"failed": ["1 element wrong"], "crashed": ["illegal address"]}.get(deed, [])
            parent.send(results.Result(kernel, build, results.Outcome(deed), faults))
