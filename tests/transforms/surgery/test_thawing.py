import shutil

import numpy as np
import pytest
import tensorflow as tf2
import tensorflow.compat.v1 as tf

from regraft.errors import RegraftError
from regraft_service.formats import sniff, thawed
from support import stock
from support.engine import run_pipeline
from support.graphs import graph_to_y, weights
from support.validating import transform
from support.variable_models import X, both_loaders, exported, serve


def network(folder):
    def function(m, x):
        hidden = tf2.nn.relu((x @ m.first) * m.scale)
        return tf2.while_loop(lambda i, _: i < 2, lambda i, t: (i + 1, t + m.last), [0, hidden])[1]

    return exported(
        folder, function, first=weights(4, 2048), scale=weights(2048), last=weights(2048)
    )


def saved_dtypes(path):
    reader = tf.train.load_checkpoint(str(path / "variables/variables"))
    return sorted(dtype.name for dtype in reader.get_variable_to_dtype_map().values())


def test_folded_weights_go_into_the_checkpoint(tmp_path):
    source, module = network(tmp_path / "m")
    path, report, _ = transform("freeze optimize thaw", source, tmp_path / "out")
    assert (report.verdict, report.evidence) == ("equivalent", "proved"), report.reason
    assert saved_dtypes(path) == ["float32"] * 2
    assert (path / "saved_model.pb").stat().st_size < 8192
    stock.assert_close(module.serve(X)["scores"], both_loaders(path, x=X)["scores"])
    assert len(tf2.saved_model.load(str(path)).variables) == 2


def test_quantized_weights_stay_quantized(tmp_path):
    source, module = network(tmp_path / "m")
    path, report, journals = transform("freeze quantize_weights thaw", source, tmp_path / "out")
    assert report.verdict == "approximate", report.reason
    assert saved_dtypes(path) == ["quint8"] * 3
    assert "decoded in every call" in journals[-1].notes[0]
    stock.assert_close(module.serve(X)["scores"], both_loaders(path, x=X)["scores"], 0.03)


@pytest.mark.parametrize("step", ["quantize_weights", "quantize_int8(portable=true)"])
def test_weights_that_are_decoded_at_load_are_stored_small_and_not_decoded_in_a_call(
    tmp_path, step
):
    def thawed_network(seed):
        kernel = weights(4, 2048, seed=seed)
        source, module = exported(tmp_path / f"m{seed}", lambda m, x: x @ m.kernel, kernel=kernel)
        pipeline = f"freeze optimize {step} thaw(decode_at_load=true)"
        path, report, _ = transform(pipeline, source, tmp_path / f"out{seed}")
        assert report.verdict == "approximate", report.reason
        outside = report.coverage.not_covered_nodes
        assert not [name for name in outside if name.endswith(("Cast", "AssignVariableOp"))]
        return path, module.serve(X)["scores"]

    (path, want), (other_path, other_want) = thawed_network(1), thawed_network(2)
    assert {"int8", "quint8"} & set(saved_dtypes(path))
    stock.assert_close(want, both_loaders(path, x=X)["scores"], 0.03)
    # Two such models have the same variable names, and must not share their values.
    first, second = (tf2.saved_model.load(str(p)) for p in (path, other_path))
    for loaded, wanted in ((first, want), (second, other_want)):
        call = loaded.signatures["serving_default"]
        stock.assert_close(wanted, call(x=tf.constant(X))["scores"], 0.03)
        assert {"Cast", "Dequantize"}.isdisjoint(op.type for op in call.graph.get_operations())
    frozen, report, _ = transform("freeze", path, tmp_path / "frozen", "saved_model")
    assert (report.verdict, report.evidence) == ("equivalent", "proved"), report.reason
    stock.assert_close(want, serve(frozen, x=X)["scores"], 0.03)


def test_decoding_at_load_is_proved_and_leaves_tables_filled(tmp_path):
    def build(x):
        entries = tf.lookup.KeyValueTensorInitializer(["a", "b"], np.float32([2, 3]))
        levels = tf.constant(np.arange(2048).astype(np.int8))
        return tf.lookup.StaticHashTable(entries, 0.0).lookup(x) * (tf.cast(levels, "float") * 0.5)

    before, words = graph_to_y(build, shape=(1,), dtype=tf.string), np.array([b"b"], object)
    path, report, journals = transform("thaw(decode_at_load=true)", before, tmp_path / "thawed")
    assert (report.verdict, report.evidence) == ("equivalent", "proved"), report.reason
    assert journals[-1].counts["weights decoded at load"] == 1
    assert both_loaders(path, x=words)["y"][:3].tolist() == [0, 1.5, 3]


def test_a_thawed_model_has_its_tables_filled_and_can_be_frozen_again(tmp_path):
    def build(x):
        entries = tf.lookup.KeyValueTensorInitializer(["a", "b"], np.float32([2, 3]))
        return tf.lookup.StaticHashTable(entries, 0.0).lookup(x)

    before, words = graph_to_y(build, shape=(None,), dtype=tf.string), np.array([b"b"], object)
    path, report, _ = transform("thaw(minimum_size=2) optimize", before, tmp_path / "thawed")
    assert report.verdict == "equivalent", report.reason
    assert saved_dtypes(path) == ["float32", "string"]
    assert both_loaders(path, x=words)["y"] == [3]
    path, report, _ = transform("freeze", path, tmp_path / "frozen", "saved_model")
    assert report.verdict == "equivalent", report.reason
    assert serve(path, x=words)["y"] == [3]


def test_a_frozen_saved_model_keeps_its_signatures_and_files(tmp_path, client):
    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.placeholder(tf.float32, (None, 4))
        y = x @ weights(4, 256)
        predict = tf.saved_model.predict_signature_def
        signatures = {"a": predict({"x": x}, {"y": y}), "b": predict({"x": x}, {"z": -y})}
        builder = tf.saved_model.Builder(str(source := tmp_path / "m"))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    (source / "notes.txt").write_text("kept")
    result = client.transform(source, "thaw")
    result.save(path := tmp_path / "out")
    shutil.rmtree(source)
    assert result.report.verdict == "equivalent", result.report.reason
    assert (saved_dtypes(path), (path / "notes.txt").read_text()) == (["float32"], "kept")
    stock.assert_close(-X @ weights(4, 256), both_loaders(path, "b", x=X)["z"])


def test_constants_in_a_tf1_branch_are_thawed_and_those_in_a_loop_are_not(tmp_path):
    def build(x):
        x = tf.cond(x[0] > 0, lambda: x * weights(4), lambda: x)
        return tf.while_loop(lambda i, _: i < 2, lambda i, t: (i + 1, t * weights(4)), [0, x])[1]

    before = graph_to_y(build, v1_control_flow=True)
    path, report, (journal,) = transform("thaw(minimum_size=4)", before, tmp_path / "out")
    assert report.verdict == "equivalent", report.reason
    assert (saved_dtypes(path), len(journal.skips)) == (["float32"], 1)
    stock.assert_close(weights(4) ** 3, serve(path, x=np.ones(4))["y"])


def test_a_result_too_large_for_protobuf_is_written_once_it_is_thawed(tmp_path, monkeypatch):
    before = graph_to_y(lambda x: x * weights(1 << 14, 4))
    monkeypatch.setattr(sniff, "MAX_MESSAGE", 1 << 16)
    with pytest.raises(RegraftError, match="`thaw`"):
        transform("optimize", before, tmp_path / "graph")
    assert transform("optimize thaw", before, tmp_path / "out")[1].verdict == "equivalent"


def test_a_checkpoint_that_is_wrong_in_one_row_is_not_equivalent(tmp_path, monkeypatch):
    def save_wrongly(prefix, arrays, save=thawed._save):
        wrong = {name: array.copy() for name, array in arrays.items()}
        for array in wrong.values():
            array[3777] += 1
        save(prefix, wrong)

    monkeypatch.setattr(thawed, "_save", save_wrongly)
    before = graph_to_y(lambda x: tf.gather(weights(5000, 2), x), shape=(1,), dtype=tf.int32)
    _, report, _ = transform("thaw", before, tmp_path / "out")
    assert report.verdict in ("diverged", "unverified"), report.reason


def test_variables_are_refused_and_small_constants_are_a_warning(tmp_path):
    source, _ = exported(tmp_path / "m", lambda m, x: x * m.gain, gain=weights(4))
    with pytest.raises(RegraftError, match="Put `freeze` before `thaw`"):
        run_pipeline("thaw", source)
    path, _, (_, journal) = transform("freeze thaw", source, tmp_path / "out")
    assert "no constant of 1024 elements" in journal.warnings[0]
    stock.assert_close(X * weights(4), both_loaders(path, x=X)["scores"])
