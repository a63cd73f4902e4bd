"""How a server is set up. Each field is a flag, and a REGRAFT_* variable of the same name."""

from __future__ import annotations

import argparse
import ipaddress
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from regraft.units import parse_bytes
from regraft_service.limits import Limits, flag

_SERVING_ONLY = (
    "metrics_listen",
    "health_listen",
    "tls_cert",
    "tls_key",
    "tls_client_ca",
    "token_file",
)


class SettingsError(Exception):
    """The server cannot start as it was asked to."""


def _setting(default: Any, about: str, **parsing: Any) -> Any:
    return field(default=default, metadata={"about": about, **parsing})


@dataclass(frozen=True)
class Settings:
    listen: str = _setting("127.0.0.1:50051", "Where to serve gRPC: HOST:PORT or unix:PATH")
    metrics_listen: str = _setting("127.0.0.1:9464", "Where to serve /metrics; empty for nowhere")
    health_listen: str = _setting(
        "", "A second address that serves only health checks, without TLS"
    )
    workers: int = _setting(
        0, "Jobs that run at once; 0 for one for each GPU, or else for each CPU core"
    )
    devices: str = _setting(
        "auto",
        "What workers run on; with gpu, each GPU is proved at start",
        choices=("auto", "cpu", "gpu"),
    )
    memory: int = _setting(
        0,
        "Memory that running jobs may expect to share; 0 for 80% of the container's",
        unit="bytes",
    )
    spool: str = _setting(tempfile.gettempdir(), "The folder that holds uploads and results")
    drain_time: int = _setting(120, "Seconds that running requests get to finish after SIGTERM")
    tls_cert: str = _setting("", "The server's certificate chain, in PEM")
    tls_key: str = _setting("", "Its private key, in PEM")
    tls_client_ca: str = _setting("", "Accept only clients with a certificate from this CA")
    token_file: str = _setting("", "Accept only the bearer tokens in this file, one a line")
    allow_unauthenticated: bool = _setting(
        False, "Listen beyond loopback with neither tokens nor client certificates"
    )
    confinement: str = _setting(
        "auto",
        "Confine workers with Landlock; with require, refuse to start without it",
        choices=("auto", "require", "off"),
    )
    allow_op: tuple[str, ...] = _setting((), "Also execute ops that match this glob")
    load_op_library: tuple[str, ...] = _setting((), "Load this shared library of custom ops")
    import_module: tuple[str, ...] = _setting(
        (), "Import this module for its ops, such as tensorflow_text"
    )
    log_level: str = _setting(
        "info", "The least that is logged", choices=("debug", "info", "warning", "error")
    )
    private: bool = _setting(False, argparse.SUPPRESS)
    limits: Limits = field(default_factory=Limits)


def variable(name: str) -> str:
    return f"REGRAFT_{name.upper()}"


def parser() -> argparse.ArgumentParser:
    about = (
        "Serve regraft over gRPC. Each flag is also a variable: --max-queue is REGRAFT_MAX_QUEUE."
    )
    result = argparse.ArgumentParser("regraft serve", description=about, allow_abbrev=False)
    for group, kind in ((result, Settings), (result.add_argument_group("limits"), Limits)):
        for setting in (f for f in fields(kind) if f.metadata):
            group.add_argument(flag(setting.name), default=argparse.SUPPRESS, **_parsing(setting))
    return result


def _parsing(setting: Any) -> dict[str, Any]:
    default, meta = setting.default, setting.metadata
    about = meta["about"].replace("%", "%%")
    if isinstance(default, bool):
        return {"help": meta["about"], "action": "store_true"}
    if isinstance(default, tuple):
        return {"help": f"{about}; may repeat", "action": "append", "metavar": "NAME"}
    if isinstance(default, str):
        shown = f" (default: {default})" if default else ""
        metavar = None if "choices" in meta else "ADDRESS" if "listen" in setting.name else "PATH"
        return {"help": about + shown, "choices": meta.get("choices"), "metavar": metavar}
    is_size = meta.get("unit") == "bytes"
    shown = Limits.format(setting.name, default) if setting.name.startswith("max_") else default
    return {
        "help": f"{about} (default: {shown})",
        "type": size if is_size else count,
        "metavar": "SIZE" if is_size else "N",
    }


def size(text: str) -> int:
    try:
        return parse_bytes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def count(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def parse(arguments: Sequence[str], environment: Mapping[str, str] = os.environ) -> Settings:
    """Flags win over variables. Exits with a message if either is wrong."""
    reader = parser()
    given = vars(reader.parse_args(arguments))
    if given.get("private"):
        given = dict.fromkeys(_SERVING_ONLY, "") | {"drain_time": 0} | given
    for setting in (f for kind in (Settings, Limits) for f in fields(kind) if f.metadata):
        text = environment.get(variable(setting.name))
        if text is None or setting.name in given or setting.name == "private":
            continue
        if isinstance(setting.default, bool):
            words = [flag(setting.name)] * (text.lower() in ("1", "true", "yes", "on"))
        else:
            items = filter(None, text.split(",")) if isinstance(setting.default, tuple) else [text]
            words = [f"{flag(setting.name)}={item.strip()}" for item in items]
        reader.prog = f"regraft serve: {variable(setting.name)}"
        given |= vars(reader.parse_args(words))
    given = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}
    limits = Limits(**{f.name: given.pop(f.name) for f in fields(Limits) if f.name in given})
    return Settings(**given, limits=limits)


def check(settings: Settings) -> None:
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise SettingsError("--tls-cert and --tls-key go together.")
    if settings.tls_client_ca and not settings.tls_cert:
        raise SettingsError("--tls-client-ca needs --tls-cert and --tls-key.")
    is_open = not (settings.token_file or settings.tls_client_ca or settings.allow_unauthenticated)
    if not is_local(settings.listen) and is_open:
        raise SettingsError(
            f"--listen {settings.listen} would let anyone who can reach it run graphs here. Add "
            "--token-file or --tls-client-ca, or say --allow-unauthenticated."
        )


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and int(port) < 1 << 16):
        raise SettingsError(
            f"'{address}' is not an address. Write HOST:PORT, such as 127.0.0.1:50051."
        )
    return host.strip("[]"), int(port)


def is_local(address: str) -> bool:
    if address.startswith("unix:"):
        return True
    host, _ = split_address(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
