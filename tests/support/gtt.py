"""TensorFlow's own Graph Transform Tool, as a reference. It can abort, so it gets a process."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import tensorflow.compat.v1 as tf

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["tensorflow.compat.v1"])


def gtt(pipeline, graph, inputs=("x",), outputs=("y",)):
    """The GraphDef that GTT makes of `graph`."""
    names = (",".join(inputs).encode(), ",".join(outputs).encode())
    with ProcessPoolExecutor(1, _PROCESSES) as pool:
        job = pool.submit(_transform, graph.SerializeToString(), *names, pipeline.encode())
        return tf.GraphDef.FromString(job.result(120))


def _transform(*args):
    from tensorflow.python.util._pywrap_transform_graph import TransformGraphWithStringInputs

    try:
        return TransformGraphWithStringInputs(*args)
    except tf.errors.OpError as error:
        raise RuntimeError(error.message) from None
