"""Connections in Graphviz's DOT language."""

from __future__ import annotations

from regraft.inspection import Inspection, producer_of


def source(inspection: Inspection) -> str:
    """Nodes get numbers for names, so that a user's text appears only inside quoted labels."""
    ids = {name: f"n{index}" for index, name in enumerate(inspection.nodes)}
    by_function: dict[str, list[str]] = {}
    edges = []
    for name, node in inspection.nodes.items():
        label = _quoted(name.removesuffix(f"@{node.function}"), node.op)
        by_function.setdefault(node.function, []).append(f"{ids[name]} [label={label}];")
        for tensor in (tensor for tensor in node.inputs if producer_of(tensor) in ids):
            label = _quoted(inspection.tensor(tensor).type_text)
            edges.append(f"{ids[producer_of(tensor)]} -> {ids[name]} [label={label}];")
        edges += [
            f"{ids[c]} -> {ids[name]} [style=dashed];" for c in node.control_inputs if c in ids
        ]
    body = [
        'node [shape=box, fontname="sans-serif"];',
        'edge [fontname="sans-serif", fontsize=10];',
    ]
    body += by_function.pop("", [])
    for index, (function, nodes) in enumerate(by_function.items()):
        body += [
            f"subgraph cluster_{index} {{",
            f"  label={_quoted(function)};",
            *(f"  {n}" for n in nodes),
            "}",
        ]
    return "digraph model {\n" + "".join(f"  {line}\n" for line in (*body, *edges)) + "}\n"


def _quoted(*lines: str) -> str:
    def escape(line: str) -> str:
        plain = "".join(c if c.isprintable() else " " for c in line)
        return plain.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

    return '"' + "\\n".join(map(escape, lines)) + '"'
