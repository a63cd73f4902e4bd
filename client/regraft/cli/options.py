"""The options that several commands share, and what their text means."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Optional

import typer

from regraft import paths, private, samples
from regraft.client import Client
from regraft.errors import Reason, RegraftError
from regraft.text import decode_text


def _option(panel: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel=panel, show_default=False, **settings)


_SCOPE, _CHECK, _SERVER = "What to work on", "Validation", "Server"
Text = Optional[str]
Texts = Optional[list[str]]
Number = Optional[float]
File = Optional[Path]

Inputs = Annotated[
    Texts,
    _option(
        _SCOPE,
        "--inputs",
        metavar="A,B",
        help="Input tensors or signature keys. Inferred if left out.",
    ),
]
Outputs = Annotated[
    Texts,
    _option(
        _SCOPE,
        "--outputs",
        metavar="Y,Z",
        help="Output tensors or signature keys. Inferred if left out.",
    ),
]
Signature = Annotated[
    Text, _option(_SCOPE, "--signature", metavar="NAME", help="One signature of a SavedModel.")
]
Tags = Annotated[
    Text, _option(_SCOPE, "--tags", metavar="A,B", help="The tags of a SavedModel's meta graph.")
]
Checkpoint = Annotated[
    File, _option(_SCOPE, "--checkpoint", help="A graph's checkpoint: its prefix or its folder.")
]
Rules = Annotated[File, _option(_SCOPE, "--rules", help="A rule file, for apply_rules.")]
Donors = Annotated[
    Texts, _option(_SCOPE, "--donor", metavar="NAME=PATH", help="A model for graft. May repeat.")
]

Shapes = Annotated[
    Texts,
    _option(
        _CHECK,
        "--shape",
        metavar="NAME=1,224,224,3",
        help="The shape of an input's probes. May repeat.",
    ),
]
Ranges = Annotated[
    Texts,
    _option(
        _CHECK, "--range", metavar="NAME=0,255", help="The range of an input's probes. May repeat."
    ),
]
Feeds = Annotated[
    Texts,
    _option(
        _CHECK,
        "--feed",
        metavar="NAME=VALUE",
        help="A fixed input: JSON, text, or a .npy or TFRecord file. May repeat.",
    ),
]
Samples = Annotated[
    Optional[list[Path]],
    _option(_CHECK, "--samples", help="Real inputs, in a .npz, .npy or TFRecord file. May repeat."),
]
Expected = Annotated[
    Optional[list[Path]],
    _option(
        _CHECK, "--expected", help="The right outputs for each sample, in a .npz or .npy file."
    ),
]
Tolerance = Annotated[
    Number,
    _option(
        _CHECK,
        "--tolerance",
        help="A lossy step's budget (0.05); with no lossy step, as --rounding.",
    ),
]
Rounding = Annotated[
    Number,
    _option(
        _CHECK,
        "--rounding",
        help="The error that counts as rounding, as a share of an output's scale.",
    ),
]
Gradients = Annotated[bool, _option(_CHECK, "--gradients", help="Compare gradients too.")]
Timing = Annotated[bool, _option(_CHECK, "--latency", help="Time both models.")]
FullImport = Annotated[
    bool,
    _option(
        _CHECK, "--full-import", help="Also import the result with its weights inside, as users do."
    ),
]
Device = Annotated[
    Text, _option(_CHECK, "--device", metavar="cpu|gpu|both", help="Where to run the models.")
]
Seed = Annotated[int, _option(_CHECK, "--seed", help="For other probes.")]
Strict = Annotated[bool, _option(_CHECK, "--strict", help="Treat `unverified` as a failure.")]
NoValidate = Annotated[
    bool, _option(_CHECK, "--no-validate", help="Run nothing; the verdict is `unverified`.")
]
Reports = Annotated[
    Optional[list[Path]],
    _option(_CHECK, "--report", help="Write the report as .json or .html. May repeat."),
]
FailingSample = Annotated[
    File,
    _option(
        _CHECK,
        "--failing-sample",
        help="On `diverged`, write the inputs that show it, as .npz for --samples.",
    ),
]

Server = Annotated[
    Text,
    _option(
        _SERVER,
        "--server",
        metavar="HOST:PORT",
        envvar="REGRAFT_SERVER",
        help="One or more servers. If left out, a private one is started.",
    ),
]
Timeout = Annotated[
    Number, _option(_SERVER, "--timeout", metavar="SECONDS", help="Stop the job after this long.")
]
TokenFile = Annotated[
    File,
    _option(_SERVER, "--token-file", help="A file with the bearer token; or set REGRAFT_TOKEN."),
]
Tls = Annotated[
    bool,
    _option(
        _SERVER, "--tls", envvar="REGRAFT_TLS", help="Use TLS, trusting the system's authorities."
    ),
]
CaFile = Annotated[
    File,
    _option(
        _SERVER, "--ca-file", envvar="REGRAFT_CA_FILE", help="Use TLS, trusting this authority."
    ),
]
CertFile = Annotated[
    File,
    _option(_SERVER, "--cert-file", envvar="REGRAFT_CERT_FILE", help="This client's certificate."),
]
KeyFile = Annotated[
    File, _option(_SERVER, "--key-file", envvar="REGRAFT_KEY_FILE", help="Its private key.")
]


def connect(given: dict[str, Any], workers: Optional[int] = 1) -> Client:
    """`given` is a command's arguments, with the server options among them."""
    if not given["server"]:
        return private.local(workers)
    token = os.environ.get("REGRAFT_TOKEN")
    if given["token_file"]:
        listed = (line.strip() for line in read_text(given["token_file"]).splitlines())
        token = next((line for line in listed if line and not line.startswith("#")), None)
    tls = {name: given[name] for name in ("tls", "ca_file", "cert_file", "key_file")}
    return Client(given["server"], token=token, **tls)


def scope_and_hints(given: dict[str, Any]) -> dict[str, Any]:
    """The client's arguments that `transform` and `compare` share."""
    fixed = {name: _value(text) for name, text in pairs(given["feed"]).items()}
    loaded = [sample for path in given["samples"] or () for sample in samples.read_file(path)]
    return {
        **{
            name: given[name]
            for name in (
                "signature tags tolerance rounding gradients latency full_import device seed "
                "timeout expected"
            ).split()
        },
        "inputs": ",".join(given["inputs"] or ()),
        "outputs": ",".join(given["outputs"] or ()),
        "shapes": {name: samples.parse_shape(text) for name, text in pairs(given["shape"]).items()},
        "ranges": {
            name: samples.parse_range(text) for name, text in pairs(given["range_"]).items()
        },
        "feeds": [{**sample, **fixed} for sample in loaded] or fixed,
    }


def pairs(texts: Optional[list[str]]) -> dict[str, str]:
    """With no `NAME=`, the value is for the model's only input."""
    found = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        found[name.strip() if equals else ""] = value if equals else name
    return found


def _value(text: str) -> Any:
    if re.search(r"\.(npy|npz|tfrecords?)(\.gz)?$", text, re.IGNORECASE):
        return Path(text)
    return samples.parse_value(text)


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise paths.file_error("read", path, error) from None


def pipeline_text(text: str) -> str:
    """`@FILE` stands for a file's contents."""
    return read_text(Path(text[1:])) if text.startswith("@") else text


def usage(message: str) -> RegraftError:
    return RegraftError(Reason.BAD_ARGUMENT, message)
