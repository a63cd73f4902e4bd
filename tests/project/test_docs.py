"""The README's commands, the examples, and the pages that repeat what the code says."""

import dataclasses
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import regraft
from regraft_service.limits import Limits, flag
from support.graphs import relu_graph
from support.servers import ROOT

EXAMPLES = {
    "swap_op": "[-0.632  0.     2.   ]",
    "copy_subgraph": "[16. 36.]",
    "replace_custom_op": "equivalent",
    "replace_matmul": "latency",
    "list_connections": "Relu Relu@__inference",
    "function_to_graph": "['Placeholder', 'Const', 'Mul', 'Const', 'AddV2'] [3. 5.]",
}


def blocks(language, page="README.md"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_commands_and_snippet_run(server, tmp_path):
    bin_folder = Path(sys.executable).parent
    environment = os.environ | {
        "PATH": f"{bin_folder}:{os.environ['PATH']}",
        "REGRAFT_SERVER": server.address,
    }

    def run(*words):
        done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and not done.stderr, done.stderr
        return done.stdout

    # `make test` is what is running now, and has set the environment up.
    assert re.findall(r"^make (\w+)", blocks("sh")[0], re.MULTILINE) == ["demo", "test"]
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    venv = bin_folder.parent
    demo = run("make", "-f", ROOT / "Makefile", f"VENV={venv}", "-o", f"{venv}/.product", "demo")
    assert "\nequivalent " in demo and "out/fast.pb   " in demo and "\n  latency " in demo
    jobs = blocks("console")
    assert len(jobs) == 4
    for typed, headline, *_ in map(str.splitlines, jobs):
        shown = run("bash", "-c", f"{typed.removeprefix('$ ')}; echo $?").splitlines()
        assert shown[-1] == str(int(headline.startswith("diverged")))
        # What a search returns depends on the processor.
        assert shown[0] == headline or ("tune" in typed and "out/fast.pb" in shown[0])
    assert run(sys.executable, "-c", "".join(blocks("python"))) == "equivalent\n"


@pytest.mark.parametrize(
    "name", sorted({p.stem for p in ROOT.glob("examples/*.py")} - {"make_model"})
)
def test_an_example_prints_what_it_sets_out_to(server, name, capsys, monkeypatch):
    # The shared server stands in for a private one, which would take ten seconds to start.
    monkeypatch.setattr(regraft, "local", lambda: regraft.Client(server.address))
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert EXAMPLES[name] in capsys.readouterr().out


def test_the_batch_snippet_runs(client, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    Path("models/relu.pb").write_bytes(relu_graph().SerializeToString())
    exec(blocks("python", "docs/batch.md")[0], {"client": client})
    assert capsys.readouterr().out == "[('relu.pb', 'equivalent')]\n"


def test_the_transform_to_copy_works_as_it_stands(tmp_path):
    use = """
import tensorflow.compat.v1 as tf
from support import engine, graphs
graph = graphs.graph_of(lambda x: tf.abs(tf.check_numerics(x, "bad"), name="y"))
print([node.op for node in engine.apply("drop_checks", graph).node])
"""
    # In a process of its own, since declaring a transform registers it.
    (script := tmp_path / "checks.py").write_text(blocks("python", "docs/architecture.md")[0] + use)
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.stdout == "['Placeholder', 'Abs']\n", done.stderr


def test_the_transform_reference_is_what_make_docs_writes():
    reference = runpy.run_path(str(ROOT / "scripts/transform_reference.py"))["reference"]
    assert reference() == (ROOT / "docs/transforms.md").read_text()


def test_every_limit_and_reason_is_documented():
    deploy, client = ((ROOT / "docs" / name).read_text() for name in ("deploy.md", "client.md"))
    for limit in dataclasses.fields(Limits):
        amount = Limits.format(limit.name, limit.default).split()[0].removesuffix(".0")
        assert f"| `{flag(limit.name)}` | {amount}" in deploy
    assert [reason for reason in regraft.Reason if f"`{reason}`" not in client] == []


def test_links_lead_somewhere():
    def exists(page, path, anchor):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
        return anchor in anchors if anchor else target.exists()

    links = [
        (page, *link)
        for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))
        for link in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text())
    ]
    assert links and [link for link in links if not exists(*link)] == []
