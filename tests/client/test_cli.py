import json
import os
import pty
import subprocess

import pytest
import tensorflow.compat.v1 as tf

from support.graphs import graph_of, relu_graph
from support.servers import REGRAFT


@pytest.fixture
def run(cli, tmp_path):
    (tmp_path / "relu.pb").write_bytes(relu_graph().SerializeToString())
    (tmp_path / "tanh.pb").write_bytes(graph_of(lambda x: tf.tanh(x, name="y")).SerializeToString())
    (tmp_path / "empty.pb").touch()
    return lambda *words: cli(*words, cwd=tmp_path)


def test_a_report_leads_with_the_verdict(run, tmp_path):
    done = run(
        "transform",
        "relu.pb",
        "-o",
        "new/out.pbtxt",
        "-t",
        "replace_op(old=Relu, new=Elu)",
        "--report",
        "r.json",
        "--range",
        "x=-1,1",
    )
    assert done.returncode == 0 and done.stdout.startswith(
        "changed   relu.pb -> new/out.pbtxt   2 -> 2 nodes"
    )
    assert 'op: "Elu"' in (tmp_path / "new/out.pbtxt").read_text()
    assert (
        json.loads((tmp_path / "r.json").read_text()).items()
        >= {"verdict": "changed", "format_version": 1}.items()
    )


def test_a_gtt_command_line_works_as_pasted(run, tmp_path):
    done = run(
        "--in_graph=relu.pb",
        "--out_graph=out.pb",
        "--inputs=x",
        "--outputs=y",
        "--transforms=\nfold_constants(ignore_errors=true)\n",
        "--output_as_text",
    )
    assert done.returncode == 0 and (tmp_path / "out.pb").read_text().startswith("node {")


def test_a_diverged_result_is_not_written_and_its_sample_replays(run, tmp_path):
    done = run(
        "transform",
        "tanh.pb",
        "-o",
        "out.pb",
        "-t",
        "hazard_wrong_tanh",
        "--failing-sample",
        "bad.npz",
    )
    assert (
        done.returncode == 1
        and "node 'y' (Softsign)" in done.stdout
        and not (tmp_path / "out.pb").exists()
    )
    again = run("compare", "tanh.pb", "relu.pb", "--samples", "bad.npz")
    assert again.returncode == 1 and again.stdout.startswith("diverged")


def test_unverified_warns_and_fails_only_under_strict(run, tmp_path):
    strict = run("transform", "relu.pb", "-o", "out.pb", "--no-validate", "--strict")
    assert strict.returncode == 1 and not (tmp_path / "out.pb").exists()
    lenient = run("transform", "relu.pb", "-o", "out.pb", "--no-validate")
    assert (
        lenient.returncode == 0 and "warning" in lenient.stderr and (tmp_path / "out.pb").exists()
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["empty.pb"], "empty.pb: the file is empty"),
        (["rel.pb"], "Did you mean 'relu.pb'?"),
        (["."], "has no saved_model.pb"),
        (["relu.pb", "-t", "optimise"], "Did you mean 'optimize'?"),
        (["relu.pb", "--shape", "x=a,b"], "is not a shape"),
        (["relu.pb", "--rules", "none.rules"], "cannot read none.rules"),
        (["relu.pb", "--report", "relu.pb"], "named both as a model"),
        (["relu.pb", "--server", "unix:nobody"], "cannot reach a regraft server"),
    ],
)
def test_bad_input_is_one_message_and_exit_2(run, tmp_path, words, message):
    done = run("transform", *words, "-o", "out.pb")
    assert done.returncode == 2 and message in done.stderr and len(done.stderr.splitlines()) == 1
    assert not (tmp_path / "out.pb").exists()


def test_rules_check_prints_a_counterexample(run, tmp_path):
    (tmp_path / "r.rules").write_text(
        "rule fine: Square(x) => Mul(x, x);\nrule oops: Relu(x) => Abs(x);"
    )
    done = run("rules", "check", "r.rules")
    assert (
        done.returncode == 1 and "holds     fine" in done.stdout and "fails     oops" in done.stdout
    )


def test_a_terminal_gets_a_progress_bar(server, run, tmp_path):
    ours, theirs = pty.openpty()
    words = [
        REGRAFT,
        "transform",
        "relu.pb",
        "-o",
        "out.pb",
        "-t",
        "hazard_sleep(amount=1)",
        "--server",
        server.address,
    ]
    subprocess.run(
        words,
        cwd=tmp_path,
        stderr=theirs,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"TERM": "xterm"},
        check=True,
    )
    assert b"transforming hazard_sleep (1/1)" in os.read(ours, 1 << 16)
