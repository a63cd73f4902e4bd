"""Handing a serialized GraphDef to TensorFlow's own importer."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.client import pywrap_tf_session as c_api
from tensorflow.python.framework import c_api_util

from regraft.errors import Reason, RegraftError
from regraft_service.runtime.environment import CannotRun, NotAllowed, OutOfDeviceMemory, TimedOut


def import_graph(data: bytes, named: Collection[str] = ()) -> Any:
    """A tf.Graph, checked as `tf.import_graph_def` checks it.

    Most of that function's time goes into a Python object for each op, which a session does
    not need. Only the `named` ops get one.
    """
    graph, options = tf.Graph(), c_api_util.ScopedTFImportGraphDefOptions()
    with translated_errors(), c_api_util.tf_buffer(data) as buffer, graph._c_graph.get() as raw:
        results = c_api.TF_GraphImportGraphDefWithResults(raw, buffer, options.options)
        c_api.TF_DeleteImportGraphDefResults(results)
    for operation in graph.new_operations() if named else ():
        if c_api.TF_OperationName(operation) in named:
            graph._create_op_from_tf_operation(operation, compute_device=False)
    return graph


@contextmanager
def translated_errors() -> Iterator[None]:
    """Turn whatever stops a graph from running into `CannotRun`, with one short line."""
    try:
        yield
    except RegraftError as error:
        kind = NotAllowed if error.reason is Reason.LIMIT_EXCEEDED else CannotRun
        raise kind(error.message.rstrip(".")) from None
    except tf.errors.DeadlineExceededError:
        raise TimedOut("it did not finish in the time allowed") from None
    except tf.errors.ResourceExhaustedError as error:
        if "GPU" in error.message:
            raise OutOfDeviceMemory("the GPU ran out of memory") from None
        raise NotAllowed("it needs more memory than the server's --max-job-memory") from None
    except tf.errors.OpError as error:
        raise CannotRun(_one_line(error.message)) from None
    except (ValueError, TypeError) as error:
        raise CannotRun(_one_line(str(error))) from None


def _one_line(message: str) -> str:
    node = re.search(r"\{\{node ([^}]+)\}\}", message)
    text = re.sub(
        r"\{\{function_node [^}]+\}\}|\d+ root error\(s\) found\.|\(0\) \w+:", "", message
    )
    text = re.split(r"\[\[|Registered devices|Registered kernels| for '\{\{node", text)[0]
    text = " ".join(re.sub(r"\{\{node ([^}]+)\}\}", r"'\1'", text).split())[:400].rstrip(". ")
    return f"{text} (at node '{node[1]}')" if node and node[1] not in text else text
