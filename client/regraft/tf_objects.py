"""TensorFlow's own objects, in and out. A caller that has or wants one has TensorFlow too."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Callable

from google.protobuf import text_format
from google.protobuf.message import EncodeError

from regraft.errors import Reason, RegraftError


def serialize(message: Any) -> bytes:
    try:
        return message.SerializeToString()
    except (EncodeError, ValueError):
        text = "the graph is larger than the 2 GiB that protobuf can write. Send a SavedModel."
        raise RegraftError(Reason.BAD_MODEL, text) from None


def as_graph(model: Any) -> tuple[bytes, list[str], list[str]] | None:
    """A tf.Graph, or a function with no state, as a GraphDef with its inputs and outputs."""
    if hasattr(model, "as_graph_def"):
        return serialize(model.as_graph_def()), [], []
    function = _concrete(model)
    if function is None or any(
        t.dtype.name in ("resource", "variant") for t in function.captured_inputs
    ):
        return None
    tf, graph = _tensorflow(), function.graph.as_graph_def()
    captured = {inner.op.name: outer for outer, inner in function.graph.captures}
    for node in graph.node:
        if node.name in captured:
            node.op = "Const"
            node.attr.pop("shape", None)
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(captured[node.name]))
    inputs = [tensor.name for tensor in function.inputs if tensor.op.name not in captured]
    return serialize(graph), inputs, [tensor.name for tensor in function.outputs]


def _concrete(model: Any) -> Any:
    if hasattr(model, "captured_inputs"):
        return model
    if hasattr(model, "get_concrete_function"):
        if model.input_signature is None:
            message = "that tf.function has no input_signature. Pass f.get_concrete_function(...)."
            raise RegraftError(Reason.BAD_ARGUMENT, message)
        return model.get_concrete_function()
    return None


def export(model: Any, folder: Path) -> None:
    """Save a Keras model, a tf.Module or a function with variables as a SavedModel."""
    tf = sys.modules.get("tensorflow")
    is_keras_3 = any(kind.__module__.startswith("keras.") for kind in type(model).__mro__)
    function = _concrete(model)
    if tf is None or not (
        function or is_keras_3 or isinstance(model, tf.__internal__.tracking.Trackable)
    ):
        raise RegraftError(
            Reason.BAD_ARGUMENT,
            f"a {type(model).__name__} is not a model. Pass a path, bytes, a GraphDef, a tf.Graph, "
            "a concrete function, a tf.Module or a Keras model.",
        )
    try:
        if function is not None:
            holder = tf.Module()
            holder.weights = list(function.variables)
            tf.saved_model.save(holder, str(folder), signatures=function)
        elif is_keras_3 and hasattr(model, "export"):
            with contextlib.redirect_stdout(io.StringIO()):
                model.export(str(folder))
        else:
            tf.saved_model.save(model, str(folder), signatures=_signatures(model))
    except (ValueError, AssertionError, TypeError, NotImplementedError, RuntimeError) as error:
        message = f"TensorFlow cannot save the {type(model).__name__}: {str(error)[:500]}"
        raise RegraftError(Reason.BAD_MODEL, message) from None


def _signatures(module: Any) -> Any:
    """Those that it was loaded with, or Keras's own, else each method with an input_signature."""
    if hasattr(module, "signatures") or hasattr(module, "trainable_weights"):
        return getattr(module, "signatures", None)
    members = {
        **{k: v for kind in type(module).__mro__[::-1] for k, v in vars(kind).items()},
        **vars(module),
    }
    names = [n for n, m in members.items() if getattr(m, "input_signature", None) is not None]
    if not names:
        raise ValueError("none of its methods is a tf.function with an input_signature")
    default = "__call__" if "__call__" in names else names[0] if len(names) == 1 else None
    return {"serving_default" if n == default else n: getattr(module, n) for n in names}


def parse_graph(data: bytes, is_text: bool) -> Any:
    kind = _tensorflow().compat.v1.GraphDef
    return text_format.Parse(data, kind()) if is_text else kind.FromString(data)


def graph_function(
    graph: Any, inputs: Mapping[str, str], outputs: Mapping[str, str]
) -> Callable[..., Any]:
    tf = _tensorflow()
    wrapped = tf.compat.v1.wrap_function(lambda: tf.compat.v1.import_graph_def(graph, name=""), [])
    find = wrapped.graph.as_graph_element
    feeds = {key: find(name) for key, name in inputs.items()}
    pruned = wrapped.prune(list(feeds.values()), {key: find(name) for key, name in outputs.items()})
    return _by_name(
        {key: feed.dtype for key, feed in feeds.items()}, lambda given: pruned(*given.values())
    )


def saved_model_function(folder: Path, signature: str) -> Callable[..., Any]:
    loaded = _tensorflow().saved_model.load(str(folder))
    names = list(loaded.signatures)
    chosen = signature or ("serving_default" if len(names) != 1 else names[0])
    if chosen not in names:
        message = f"pass one of its signatures to function(): {', '.join(names) or 'it has none'}."
        raise RegraftError(Reason.AMBIGUOUS, message)
    specs = loaded.signatures[chosen].structured_input_signature[1]
    dtypes = {key: spec.dtype for key, spec in sorted(specs.items())}
    # Going through `loaded` keeps its variables alive.
    return _by_name(dtypes, lambda given: loaded.signatures[chosen](**given))


def _by_name(dtypes: Mapping[str, Any], run: Callable[[dict[str, Any]], Any]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(dtypes, args))
        given.update({key if key in dtypes else f"{key}:0": v for key, v in kwargs.items()})
        if set(given) != set(dtypes) or len(args) > len(dtypes):
            raise TypeError(f"the model takes the inputs {', '.join(dtypes) or '(none)'}")
        convert = _tensorflow().convert_to_tensor
        results = run({key: convert(given[key], dtype) for key, dtype in dtypes.items()})
        return next(iter(results.values())) if len(results) == 1 else results

    return function


def _tensorflow() -> Any:
    try:
        import tensorflow
    except ImportError:
        message = "this needs TensorFlow on the caller's side. Use save() or to_bytes() instead."
        raise RegraftError(Reason.NOT_INSTALLED, message) from None
    return tensorflow
