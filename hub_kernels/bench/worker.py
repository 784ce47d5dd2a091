"""A process for the measurements, so that a crash, a lack of memory or a fault on the GPU costs one case."""

import multiprocessing
import os
import threading
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from importlib import import_module
from typing import Any

from ..errors import KernelError


class Worker:
    """Calls a module's functions in another process, which alone imports it. A call that raises gets a new one."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._pool: ProcessPoolExecutor | None = None

    def call(self, function: str, *args: object) -> Any:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _end_with_parent)
        try:
            return self._pool.submit(_call, self._module, function, *args).result()
        except BrokenProcessPool:
            self.close()
            raise KernelError("the measuring process crashed or was killed, perhaps for lack of memory") from None
        except KernelError:
            self.close()
            raise

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
        self._pool = None


def _call(module: str, function: str, *args: object) -> object:
    try:
        return getattr(import_module(module), function)(*args)
    except Exception as error:  # Its own class might not unpickle, or would make the parent import torch.
        raise KernelError(str(error) or type(error).__name__) from None


def _end_with_parent() -> None:
    """A pool's process would outlive a killed parent, and keep the GPU's memory."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
