"""Setting up a worker's device, and proving that it computes."""

from __future__ import annotations

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.python.util import _pywrap_util_port

from regraft.errors import Reason, RegraftError
from regraft_service import cuda
from regraft_service.formats import graphdef
from regraft_service.ir.editor import Editor
from regraft_service.runtime.environment import CannotRun, Environment, OutOfDeviceMemory
from regraft_service.runtime.session import Session


def uses_onednn() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())


def prove(env: Environment) -> None:
    """Run a small graph, which also starts the device and the thread pools."""
    # TF32 keeps ten bits of a float32, which would pass for a difference between two graphs.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    if env.device == "gpu" and not tf.config.list_physical_devices("GPU"):
        cause = cuda.start_driver() or "the driver works, so install regraft with its `gpu` extra"
        raise RegraftError(Reason.NO_DEVICE, f"TensorFlow sees no GPU: {cause}.")
    module = graphdef.to_module(GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION}))
    edit = Editor(module)
    matrix = edit.constant(np.array([[1, 2], [3, 4]], np.float32), near=module.main)
    product = edit.add("MatMul", [matrix, matrix], near=module.main)
    edit.set_device(product, f"/device:{env.device.upper()}:0")
    try:
        with Session(module.main, [product.out], (), env) as session:
            (got,) = session.run([product.out], {})
    except (CannotRun, OutOfDeviceMemory) as error:
        message = f"the {env.device} cannot run a small product: {error}."
        raise RegraftError(Reason.NO_DEVICE, message) from None
    if got.tolist() != [[7, 10], [15, 22]]:
        raise RegraftError(Reason.NO_DEVICE, f"the {env.device} computed a small product wrongly.")
