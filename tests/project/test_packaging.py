import os
import subprocess
import sys
import tomllib

import pytest

from support.environments import environment
from support.graphs import relu_graph
from support.servers import ROOT, need

USE_EVERYTHING = """
import asyncio, importlib.util, sys, regraft, regraft.batch
assert not importlib.util.find_spec("tensorflow")
client, swap = regraft.AsyncClient(sys.argv[1]), "replace_op(old=Relu, new=Elu)"
result = asyncio.run(client.transform("in/relu.pb", swap, feeds={"x": [-1, 0, 1, 2]}))
result.report.save("report.json")
assert regraft.Report.load("report.json") == result.report and b"Elu" in result.to_bytes()
print(result.report.verdict)
"""


def test_the_full_package_has_the_clients_dependencies():
    full, client = (
        tomllib.loads((f / "pyproject.toml").read_text())["project"]
        for f in (ROOT, ROOT / "client")
    )
    assert set(client["dependencies"]) <= set(full["dependencies"])
    assert client["optional-dependencies"].items() <= full["optional-dependencies"].items()


@pytest.mark.parametrize("age", ["python 3.9 with protobuf 4", "the newest of everything"])
def test_the_client_alone_installs_and_calls_a_server(server, tmp_path, age):
    python, pins = sys.executable, []
    if "3.9" in age:
        python = need(
            os.environ.get("REGRAFT_TEST_OLD_PYTHON"), "REGRAFT_TEST_OLD_PYTHON, a Python 3.9"
        )
        pins = ["protobuf==4.21.12", "grpcio==1.56.2", "numpy==1.21.6"]
    programs = environment(tmp_path / "venv", python, ROOT / "client", *pins)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/relu.pb").write_bytes(relu_graph().SerializeToString())

    def run(program, *words):
        return subprocess.run(
            [programs / program, *words], cwd=tmp_path, capture_output=True, text=True
        )

    done = run("python", "-c", USE_EVERYTHING, server.address)
    assert done.stdout == "changed\n", done.stderr
    for words in (
        ["batch", "in", "-o", "out"],
        ["inspect", "in/relu.pb", "--path", "x", "y"],
        ["transform", "in/relu.pb", "-o", "o.pb"],
    ):
        done = run("regraft", *words, "--server", server.address)
        assert done.returncode == 0, done.stderr
    alone = run("regraft", "transform", "in/relu.pb", "-o", "out.pb")
    assert alone.returncode == 2 and "no server of its own" in alone.stderr
