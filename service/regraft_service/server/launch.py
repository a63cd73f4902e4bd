"""A worker's entry point, which the server can name without importing the worker or TensorFlow."""

from __future__ import annotations

import importlib
import os
import socket

from regraft_service import handoff


def enter_worker(channel: socket.socket, config: handoff.WorkerConfig) -> None:
    if config.without_onednn:
        # A fork would have ended the threads of NumPy's BLAS, and confinement allows none.
        os.environ.update({handoff.ONEDNN_VARIABLE: "0", "OPENBLAS_NUM_THREADS": "1"})
        importlib.import_module(handoff.PRELOAD_MODULE)
    importlib.import_module("regraft_service.worker.main").run_worker(channel, config)
