"""`regraft inspect`, `regraft transforms` and `regraft rules check`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, Optional

import typer

from regraft import codec, sources
from regraft.cli import options as o
from regraft.cli import output
from regraft.errors import Reason, RegraftError, did_you_mean
from regraft.render import terminal

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _query(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Connections", show_default=False, **settings)


def inspect(
    model: Annotated[
        Path, typer.Argument(help="A graph, MetaGraph, SavedModel or archive.", show_default=False)
    ],
    as_json: Json = False,
    dot: Annotated[bool, typer.Option("--dot", help="Print the connections for Graphviz.")] = False,
    connections: Annotated[
        bool,
        _query("--connections", help="List every node with its inputs, outputs and consumers."),
    ] = False,
    name: Annotated[
        o.Text, _query("--name", metavar="GLOB", help="Only nodes with this name.")
    ] = None,
    op: Annotated[
        o.Text, _query("--op", metavar="GLOB", help="Only nodes of this op type.")
    ] = None,
    scope: Annotated[
        o.Text, _query("--scope", metavar="SCOPE", help="Only nodes under this name scope.")
    ] = None,
    upstream: Annotated[
        o.Text, _query("--upstream", metavar="NODE", help="Only this node and what it needs.")
    ] = None,
    downstream: Annotated[
        o.Text,
        _query("--downstream", metavar="NODE", help="Only this node and what it influences."),
    ] = None,
    depth: Annotated[
        Optional[int], _query("--depth", min=0, help="How far --upstream and --downstream go.")
    ] = None,
    path: Annotated[
        Optional[tuple[str, str]],
        _query("--path", metavar="FROM TO", help="Only a shortest path between two nodes."),
    ] = None,
    strip_scopes: Annotated[
        bool, _query("--strip-scopes", help="Shorten a/b/Relu to Relu.")
    ] = False,
    signature: o.Signature = None,
    tags: o.Tags = None,
    server: o.Server = None,
    timeout: o.Timeout = None,
    token_file: o.TokenFile = None,
    tls: o.Tls = False,
    ca_file: o.CaFile = None,
    cert_file: o.CertFile = None,
    key_file: o.KeyFile = None,
) -> None:
    """Show a model's inputs, outputs and contents, or how its nodes connect."""
    given = dict(locals())
    listing = any((connections, name, op, scope, upstream, downstream, path, strip_scopes))
    if depth is not None and not (upstream or downstream):
        raise o.usage("--depth goes with --upstream or --downstream.")
    sources.on_disk(model)
    with output.progress_bar("starting") as progress, o.connect(given) as client:
        found = client.inspect(
            model,
            signature=signature,
            tags=tags,
            connections=listing or dot or as_json,
            timeout=timeout,
            progress=progress,
        )
    if path:
        found = found.path(*path)
    if upstream:
        found = found.upstream(upstream, depth)
    if downstream:
        found = found.downstream(downstream, depth)
    found = found.select(name, op, scope)
    if strip_scopes:
        found = found.strip_scopes()
    if as_json or dot:
        sys.stdout.write(found.to_json() if as_json else found.to_dot())
    else:
        output.show(
            terminal.connections_text(found) if listing else terminal.summary_text(found.summary)
        )


def transforms(
    name: Annotated[
        o.Text, typer.Argument(help="One transform, to see its arguments.", show_default=False)
    ] = None,
    as_json: Json = False,
    server: o.Server = None,
    timeout: o.Timeout = None,
    token_file: o.TokenFile = None,
    tls: o.Tls = False,
    ca_file: o.CaFile = None,
    cert_file: o.CertFile = None,
    key_file: o.KeyFile = None,
) -> None:
    """List the transforms that a pipeline can use."""
    given = dict(locals())
    with output.progress_bar("starting"), o.connect(given) as client:
        known = client.capabilities(timeout=timeout).transforms
    chosen = [transform for transform in known if name in (None, transform.name)]
    if name and not chosen:
        hint = did_you_mean(name, [transform.name for transform in known])
        raise RegraftError(Reason.UNKNOWN_NAME, f"there is no transform '{name}'.{hint}")
    if as_json:
        print(json.dumps(codec.to_plain(chosen), indent=2))
    else:
        output.show(terminal.transform_text(chosen[0]) if name else terminal.transforms_text(known))


def check_rules(
    file: Annotated[Path, typer.Argument(help="A rule file.", show_default=False)],
    as_json: Json = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Treat a rule that could not be checked as a failure.")
    ] = False,
    server: o.Server = None,
    timeout: o.Timeout = None,
    token_file: o.TokenFile = None,
    tls: o.Tls = False,
    ca_file: o.CaFile = None,
    cert_file: o.CertFile = None,
    key_file: o.KeyFile = None,
) -> None:
    """Test each rule alone on generated tensors, values and gradients.

    Exits 1, with a counterexample, if a rule breaks its promise.
    """
    given, text = dict(locals()), o.read_text(file)
    with output.progress_bar("checking"), o.connect(given) as client:
        try:
            checks = client.check_rules(text, timeout=timeout)
        except RegraftError as error:
            raise error.within(str(file)) if error.reason is Reason.BAD_RULES else error from None
    if as_json:
        print(json.dumps(codec.to_plain(checks), indent=2))
    else:
        output.show(terminal.rule_checks_text(checks))
    if any(check.status == "fails" or (strict and check.status == "unchecked") for check in checks):
        raise typer.Exit(1)
