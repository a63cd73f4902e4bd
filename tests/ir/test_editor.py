import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from regraft_service.formats import graphdef
from regraft_service.ir import dtypes, tensors
from regraft_service.ir.editor import Editor
from regraft_service.ir.weights import Weights
from support import stock
from support.engine import model_of
from support.graphs import graph_of, node_named


def editing(graph):
    module = model_of(graph, outputs=["y"]).module
    return Editor(module), module.main


def finished(edit):
    edit.finish()
    return graphdef.to_proto(edit.module)


def test_consumers_of_a_bypassed_node_wait_for_what_it_waited_for():
    def build(x):
        with tf.control_dependencies([tf.no_op(name="first")]):
            copy = tf.identity(x, name="copy")
        tf.negative(copy, name="y")

    edit, graph = editing(graph_of(build))
    edit.replace(graph.node("copy"), by=graph.value("x"))
    assert node_named(finished(edit), "y").input == ["x", "^first"]


def test_a_new_node_takes_the_name_and_device_of_the_one_it_replaces():
    def build(x):
        with tf.device("/cpu:0"):
            tf.square(x, name="y")

    before = graph_of(build)
    edit, graph = editing(before)
    y = graph.node("y")
    edit.replace(y, by=edit.add("Mul", [y.inputs[0]] * 2, near=graph).out)
    after = finished(edit)
    assert [(n.name, n.op, n.device) for n in after.node][1:] == [("y", "Mul", "/device:CPU:0")]
    stock.assert_same_outputs(before, after)


def test_an_output_that_is_replaced_by_an_old_tensor_keeps_its_name():
    edit, graph = editing(graph_of(lambda x: tf.negative(-x, name="y")))
    edit.replace(graph.node("y"), by=graph.value("x"))
    assert [(n.name, n.op) for n in finished(edit).node] == [
        ("x", "Placeholder"),
        ("y", "Identity"),
    ]


def test_a_constant_made_inside_a_tf1_loop_joins_the_loop():
    def build(x):
        steps = (lambda i, v: i < 3), (lambda i, v: (i + 1, tf.negative(v, name="flip")))
        tf.identity(tf.while_loop(*steps, [0, x])[1], name="y")

    before = graph_of(build, v1_control_flow=True)
    edit, graph = editing(before)
    flip = graph.node("while/flip")
    edit.rewrite(flip, "Mul", [flip.inputs[0], edit.constant(-1, dtypes.FLOAT32, near=flip)])
    stock.assert_same_outputs(before, finished(edit))


def test_colocation_follows_a_rename():
    def build(x):
        with tf.colocate_with(anchor := tf.abs(x, name="anchor")):
            tf.negative(anchor, name="y")

    edit, graph = editing(graph_of(build))
    edit.rename(graph.node("anchor"), "moved")
    assert node_named(finished(edit), "y").attr["_class"].list.s == [b"loc:@moved"]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int64", "bool", "complex64"])
@pytest.mark.parametrize("listed", [0, 1, 3])
def test_listed_values_are_padded_as_tensorflow_pads_them(dtype, listed):
    kind = tf.as_dtype(dtype)
    source = np.array([1, 0, 1][:listed]).astype(kind.as_numpy_dtype)
    proto = (
        tf.make_tensor_proto(source, kind, [2, 3])
        if listed
        else tf.make_tensor_proto(0, tf.int32, [2, 3])
    )
    if not listed:
        proto.ClearField("int_val")
        proto.dtype = kind.as_datatype_enum
    want = tf.io.parse_tensor(proto.SerializeToString(), kind).numpy()
    assert tensors.same_bits(want, tensors.decode(proto, Weights()))
