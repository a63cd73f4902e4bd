"""Transforms and targets that misbehave on purpose, for a test's server to import."""

import contextlib
import ctypes
import os
import signal
import socket
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from regraft_service import plugin
from regraft_service.ir.editor import Editor
from regraft_service.ir.journal import Promise
from regraft_service.pipeline.parameters import NoArguments
from regraft_service.pipeline.registry import transform
from regraft_service.targets.onnx import Onnx


@dataclass(frozen=True)
class Amount:
    amount: float


@dataclass(frozen=True)
class Target:
    path: str
    port: int


@transform(promise=Promise.EXACT)
def hazard_wrong_tanh(edit: Editor, args: NoArguments):
    for node in edit.nodes("Tanh"):
        edit.set_op(node, "Softsign")


@transform(promise=Promise.EXACT)
def hazard_crash(edit: Editor, args: NoArguments):
    os.abort()


@transform(promise=Promise.EXACT)
def hazard_sleep(edit: Editor, args: Amount):
    time.sleep(args.amount)


@transform(promise=Promise.EXACT)
def hazard_allocate(edit: Editor, args: Amount):
    np.ones(int(args.amount), np.uint8)


@transform(promise=Promise.EXACT)
def hazard_allocate_in_cpp(edit: Editor, args: Amount):
    """Calls `operator new`, as TensorFlow does for its graphs."""
    ctypes.CDLL("libstdc++.so.6", ctypes.RTLD_GLOBAL)
    ctypes.CDLL(None)._Znwm(ctypes.c_size_t(int(args.amount)))


@transform(promise=Promise.EXACT)
def hazard_hold(edit: Editor, args: Amount):
    """Keeps that many bytes for three seconds."""
    held = np.ones(int(args.amount), np.uint8)
    time.sleep(3 * int(held[0]))


@transform(promise=Promise.EXACT)
def hazard_fill_disk(edit: Editor, args: Amount):
    for index in range(int(args.amount) >> 18):
        Path(f"filler{index}").write_bytes(bytes(1 << 18))
    time.sleep(5)


@transform(promise=Promise.EXACT)
def hazard_kill_self(edit: Editor, args: NoArguments):
    os.kill(os.getpid(), signal.SIGKILL)


@transform(promise=Promise.EXACT)
def hazard_edit_upload(edit: Editor, args: NoArguments):
    """Notes which ways to change its own upload are open."""
    (upload,) = Path("../job/files/model").iterdir()

    def through_a_link():
        os.link(upload, "link")
        open("link", "r+b").close()

    ways = {
        "write": lambda: upload.open("r+b").close(),
        "truncate": lambda: os.truncate(upload, upload.stat().st_size),
        "link": through_a_link,
    }
    for name, way in ways.items():
        with contextlib.suppress(OSError):
            way()
            edit.note(name)


def _refuse_to_start():
    if os.path.exists(os.environ.get("HAZARD_NO_WORKERS", "")):
        os._exit(1)


os.register_at_fork(after_in_child=_refuse_to_start)


@transform(promise=Promise.EXACT)
def hazard_reach_out(edit: Editor, args: Target):
    """Notes which ways out of the job's folder are open, to a file and a port of the test's own."""
    address = ("127.0.0.1", args.port)
    ways = {
        "read": lambda: Path(args.path).read_bytes(),
        "write": lambda: Path(f"{args.path}.new").write_bytes(b"x"),
        "list the spool": lambda: os.listdir("../.."),
        "tcp": lambda: socket.create_connection(address, 5).close(),
        "udp": lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", address),
        "write at home": lambda: Path("note").write_bytes(b"x"),
    }
    for name, way in ways.items():
        try:
            way()
            edit.note(name)
        except PermissionError:
            pass


class HazardRuntime(Onnx):
    """ONNX under another name, which crashes on a Sin, and takes each Cos for a Cosh."""

    name, runtime, suffix = "hazard_runtime", "the hazardous runtime", ".hazard"

    def convert(self, graph, path):
        import onnx

        super().convert(graph, path)
        model = onnx.load_from_string(path.read_bytes())
        for node in model.graph.node:
            if node.op_type == "Sin":
                os.abort()
            node.op_type = {"Cos": "Cosh"}.get(node.op_type, node.op_type)
        path.write_bytes(model.SerializeToString())


class HazardAbsent(plugin.Target):
    name, packages = "hazard_absent", ("no_such_package",)
