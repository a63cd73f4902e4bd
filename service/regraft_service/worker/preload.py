"""What the forkserver imports, once, for every worker.

Nothing here may run an op or list devices: a child would then hang, or inherit CUDA.
"""

from __future__ import annotations

import gc
import importlib
import json
import os

from regraft_service import handoff

failure: str | None = None
"""Why no worker can work. The forkserver has no way to say so, so each worker does."""


def _load() -> None:
    import tensorflow as tf

    from regraft_service.pipeline import registry

    extensions = json.loads(os.environ.get(handoff.EXTENSIONS_VARIABLE, "{}"))
    for library in extensions.get("libraries", ()):
        tf.load_op_library(os.path.abspath(library))
    for module in extensions.get("modules", ()):
        importlib.import_module(module)
    for transform in registry.transforms().values():
        _ = transform.parameters
    importlib.import_module("regraft_service.worker.jobs")
    importlib.import_module("regraft_service.worker.main")


# TensorFlow greets on stderr, which is the server's JSON log.
os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
# The user's own Keras may be set to JAX or PyTorch.
os.environ["KERAS_BACKEND"] = "tensorflow"
# Older CPUs have it off by default, and cannot run channels-first convolutions without it.
os.environ.setdefault(handoff.ONEDNN_VARIABLE, "1")
gc.disable()
try:
    _load()
except Exception as error:
    failure = f"{type(error).__name__}: {error}"
# A child's collector would otherwise touch, and so copy, every page of these objects.
gc.freeze()
