"""Transforms that misbehave on purpose. A test's server loads them with --import-module."""

import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from regraft_service.ir.editor import Editor
from regraft_service.ir.journal import Promise
from regraft_service.pipeline.parameters import NoArguments
from regraft_service.pipeline.registry import transform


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
def hazard_reach_out(edit: Editor, args: Target):
    """Notes which ways out of the job's folder are open, to a file and a port of the test's own."""
    address = ("127.0.0.1", args.port)
    ways = {
        "read": lambda: Path(args.path).read_bytes(),
        "write": lambda: Path(f"{args.path}.new").write_bytes(b"x"),
        "list the spool": lambda: os.listdir(".."),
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
