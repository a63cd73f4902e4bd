"""kfp needs an older protobuf than the server has, so it gets an environment of its own."""

import os
import subprocess
import sys

import tensorflow.compat.v1 as tf

from support.environments import environment
from support.graphs import node_named, relu_graph
from support.servers import ROOT

PIPELINE = """
import os, sys
from kfp import compiler, dsl, local
from regraft.integrations.kubeflow import transform_component

transform = transform_component("example/regraft-client")

@dsl.pipeline
def convert(uri: str, server: str, allow: str) -> str:
    model = dsl.importer(uri, dsl.Model).output
    swap = "replace_op(old=Relu, new=Elu)"
    return transform(model=model, server=server, pipeline=swap, allow=allow).outputs["Output"]

compiler.Compiler().compile(convert, "pipeline.yaml")
local.init(local.SubprocessRunner(use_venv=False), os.path.abspath(sys.argv[2]))
task = convert(uri=os.path.abspath("relu.pb"), server=sys.argv[1], allow=sys.argv[2])
print("verdict:", task.output)
"""


def test_the_component_compiles_runs_and_stops_a_verdict_that_is_not_allowed(server, tmp_path):
    programs = environment(tmp_path / "venv", sys.executable, f"{ROOT / 'client'}[kubeflow]")
    (tmp_path / "relu.pb").write_bytes(relu_graph().SerializeToString())
    (tmp_path / "convert.py").write_text(PIPELINE)

    def run(allow):
        words, path = (
            [programs / "python", "convert.py", server.address, allow],
            f"{programs}:{os.environ['PATH']}",
        )
        return subprocess.run(
            words, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )

    allowed = run("changed")
    assert "verdict: changed" in allowed.stdout, allowed.stdout + allowed.stderr
    assert "example/regraft-client" in (tmp_path / "pipeline.yaml").read_text()
    (result,) = tmp_path.glob("changed/**/transformed")
    assert node_named(tf.GraphDef.FromString(result.read_bytes()), "y").op == "Elu"
    assert run("equivalent").returncode != 0 and not list(
        tmp_path.glob("equivalent/**/transformed")
    )
