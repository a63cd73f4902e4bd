"""From uploaded files to a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from regraft.errors import Reason, RegraftError
from regraft.paths import inside
from regraft.sources import SAVED_MODEL_FILES
from regraft_service.formats import archives, graphdef, meta_graph, op_defs, sniff
from regraft_service.formats.model import Kind, Model
from regraft_service.ir import ops
from regraft_service.ir.weights import Weights
from regraft_service.limits import Limits

VARIABLES_PREFIX = "variables/variables"


@dataclass(frozen=True)
class Source:
    """A folder that holds one model and nothing else."""

    name: str
    root: Path
    main: str = ""
    """The file with the graph. If empty, it is looked for."""
    checkpoint: str = ""
    tags: Sequence[str] | None = None


def read_model(source: Source, limits: Limits, any_tags: bool = False) -> Model:
    """With `any_tags`, an ambiguous choice of meta graph falls on the first."""
    try:
        return _read(source, limits, any_tags)
    except RegraftError as error:
        raise error.within(source.name) from None


def _read(source: Source, limits: Limits, any_tags: bool) -> Model:
    root, checkpoint = source.root, source.checkpoint
    path = inside(root, source.main) if source.main else _find_main(root)
    if not path.is_file():
        raise RegraftError(Reason.BAD_UPLOAD, f"'{source.main}' is not among its files.")
    if archives.is_archive(path):
        root = source.root.with_name(f"{source.root.name}.expanded")
        if not root.exists():
            root.mkdir()
            archives.expand(path, root, limits)
        path, checkpoint = _find_main(root), ""
    weights = Weights()
    message, is_text = sniff.parse_file(path, weights, limits)
    index, meta = 0, None if isinstance(message, GraphDef) else message
    if isinstance(message, SavedModel):
        kind, index = Kind.SAVED_MODEL, _choose_meta_graph(message, source.tags, any_tags)
        meta, root = message.meta_graphs[index], path.parent
        checkpoint = VARIABLES_PREFIX if any(root.glob(f"{VARIABLES_PREFIX}*")) else ""
    else:
        kind = Kind.GRAPH if meta is None else Kind.META_GRAPH
        checkpoint = checkpoint or _checkpoint_beside(path, root)
    if meta is None:
        module = graphdef.to_module(message, weights, limits)
    else:
        find_op = op_defs.finder(meta.meta_info_def.stripped_op_list.op)
        module = graphdef.to_module(meta.graph_def, weights, limits, find_op)
        meta_graph.claim_names(meta, module)
    files = {p.relative_to(root).as_posix(): p for p in _files_under(root) if p != path}
    if kind is not Kind.SAVED_MODEL:
        files = {name: p for name, p in files.items() if checkpoint and name.startswith(checkpoint)}
        if checkpoint and not files:
            raise RegraftError(Reason.BAD_UPLOAD, f"it has no checkpoint '{checkpoint}'.")
    if checkpoint:
        inside(root, checkpoint)
        # A checkpoint knows each variable by its node's name.
        module.held.update(module.main.nodes(*ops.VARIABLES))
    wrapper = None if meta is None else message
    return Model(source.name, kind, module, path, is_text, wrapper, index, root, files, checkpoint)


def _files_under(root: Path) -> list[Path]:
    return sorted(path for path in root.rglob("*") if path.is_file())


def _find_main(root: Path) -> Path:
    files = _files_under(root)
    if len(files) == 1:
        return files[0]
    saved = [p for p in files if p.name in SAVED_MODEL_FILES]
    folders = {p.parent for p in saved}
    # A SavedModel may carry another among its assets.
    outermost = {f for f in folders if not folders.intersection(f.parents)}
    candidates = [min(p for p in saved if p.parent == folder) for folder in sorted(outermost)]
    candidates = candidates or [p for p in files if p.suffix in (".meta", ".pb", ".pbtxt")]
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        names = ", ".join(p.relative_to(root).as_posix() for p in candidates[:8])
        raise RegraftError(Reason.AMBIGUOUS, f"it holds several models: {names}. Send one of them.")
    if any(p.name == "config.json" for p in files):
        message = "it is a .keras file. Load it with Keras and pass the model, or model.export()."
    else:
        message = "it holds no saved_model.pb, .meta, .pb or .pbtxt file."
    raise RegraftError(Reason.BAD_MODEL, message)


def _checkpoint_beside(path: Path, root: Path) -> str:
    stem = path.with_suffix("")
    names = {p.name for p in path.parent.iterdir() if p != path and p.is_file()}
    is_sharded = any(n.startswith(f"{stem.name}-00000-of-") for n in names)
    found = is_sharded or {stem.name, f"{stem.name}.index"} & names
    return stem.relative_to(root).as_posix() if found else ""


def _choose_meta_graph(saved: Any, tags: Sequence[str] | None, any_tags: bool) -> int:
    sets = [set(meta.meta_info_def.tags) for meta in saved.meta_graphs]
    options = "; ".join(f"'{','.join(sorted(s))}'" for s in sets)
    if tags is not None:
        if set(tags) not in sets:
            message = f"no meta graph has the tags '{','.join(tags)}'. It has: {options}."
            raise RegraftError(Reason.UNKNOWN_NAME, message)
        return sets.index(set(tags))
    if {"serve"} in sets:
        return sets.index({"serve"})
    if len(sets) > 1 and not any_tags:
        message = f"it has several meta graphs. Choose one with --tags: {options}."
        raise RegraftError(Reason.AMBIGUOUS, message)
    return 0
