"""Keeping what the outputs need, cut at the inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from regraft.errors import Reason, RegraftError, did_you_mean
from regraft_service.formats import likely, meta_graph
from regraft_service.formats.model import Kind, Model
from regraft_service.ir import frames, ops, pruning, traversal
from regraft_service.ir.dtypes import RESOURCE, DType
from regraft_service.ir.editor import Editor, refuse
from regraft_service.ir.graph import Module, Node, Value
from regraft_service.ir.journal import Promise
from regraft_service.ir.tensors import Shape
from regraft_service.pipeline.context import Context
from regraft_service.pipeline.parameters import NoArguments
from regraft_service.pipeline.registry import transform
from regraft_service.transforms import control_edges, endpoints


@transform(promise=Promise.EXACT)
def extract(edit: Editor, args: NoArguments, context: Context) -> None:
    """Keep what the outputs need, and cut the graph at the inputs.

    An input may be any tensor, on any port. It becomes a placeholder with the inferred dtype and
    shape, and is fed by the same name. Variables and tables keep their initializers. A SavedModel
    or MetaGraph also keeps what its signatures, saver and collections need: run `freeze` to get
    the part alone.
    """
    keep_needed(edit, context)


@dataclass(frozen=True)
class StripUnusedNodes:
    type: str | None = None
    """The dtype of each new placeholder, such as `float`. It is inferred if left out."""
    shape: str | None = None
    """The shape of each new placeholder, such as `"-1,224,224,3"`. It is inferred if left out."""
    name: list[str] = field(default_factory=list)
    """An input that has its own `type_for_name` or `shape_for_name`."""
    type_for_name: list[str] = field(default_factory=list)
    """The dtype for each `name`, in the same order."""
    shape_for_name: list[str] = field(default_factory=list)
    """The shape for each `name`, in the same order."""

    def __post_init__(self) -> None:
        for key in ("type_for_name", "shape_for_name"):
            if len(getattr(self, key)) not in (0, len(self.name)):
                raise ValueError(f"give one '{key}' for each 'name', or none.")
        for text in filter(None, [self.type, *self.type_for_name]):
            DType.of(text)
        for text in filter(None, [self.shape, *self.shape_for_name]):
            _parse_shape(text)


@transform(promise=Promise.EXACT)
def strip_unused_nodes(edit: Editor, args: StripUnusedNodes, context: Context) -> None:
    """`extract`, with arguments that set the dtypes and shapes of the new placeholders.

    Placeholders that exist already stay as they are.
    """
    inputs = edit.module.inputs
    named = [_input_named(edit.module, name) for name in args.name]
    new = [value for value in inputs.values() if _wants_cut(value) or value in named]
    types = dict.fromkeys(new, args.type) | dict(zip(named, args.type_for_name, strict=False))
    shapes = dict.fromkeys(new, args.shape) | dict(zip(named, args.shape_for_name, strict=False))
    for value in named:
        if value.node.op in ops.PLACEHOLDERS:
            edit.skip(value.node, "it is a placeholder already, and keeps its dtype and shape")
    keep_needed(
        edit,
        context,
        {value: DType.of(text) for value, text in types.items() if text},
        {value: _parse_shape(text) for value, text in shapes.items() if text is not None},
    )


def _input_named(module: Module, name: str) -> Value:
    value = module.inputs.get(name) or module.main.value(name)
    if value not in module.inputs.values():
        hint = did_you_mean(name, module.inputs) or " Name it with --inputs."
        raise RegraftError(Reason.UNKNOWN_NAME, f"'{name}' is not an input.{hint}")
    return value


def _parse_shape(text: str) -> Shape:
    words = [word.strip() for word in text.strip("[]() ").split(",") if word.strip()]
    free = ("-1", "?", "None")
    if not all(word in free or (word.isdecimal() and len(word) < 19) for word in words):
        raise ValueError(f"'{text}' is not a shape. Write one as \"-1,224,224,3\".")
    return tuple(None if word in free else int(word) for word in words)


def keep_needed(
    edit: Editor,
    context: Context,
    dtypes: Mapping[Value, DType] | None = None,
    shapes: Mapping[Value, Shape] | None = None,
    with_initializers: bool = True,
) -> None:
    """What `extract` does. `dtypes` and `shapes` override those inferred for new placeholders."""
    module, dtypes, shapes = edit.module, dtypes or {}, shapes or {}
    is_plain, before = context.model.kind is Kind.GRAPH, module.node_count
    module.pinned -= module.incidental
    module.incidental = set()
    interface = {value.node for value in (*module.inputs.values(), *module.outputs.values())}
    module.pinned |= interface
    chosen = [
        value
        for value in dict.fromkeys(module.inputs.values())
        if _wants_cut(value) or (value in (*dtypes, *shapes) and not _is_cut(value))
    ]
    for problem in _problems(module, chosen, dtypes).values():
        raise refuse(problem)
    for value in module.outputs.values():
        if loop := edit.frames.of(value.node):
            raise refuse(
                f"output '{value.name}' is inside the loop '{loop[-1]}', and has a value for each "
                "iteration. Name one of the loop's Exit nodes."
            )
    # A plain graph's variables are held for their names only: a checkpoint may have spare ones.
    spare = module.held - interface if is_plain else set()
    module.pinned -= spare
    _cut(edit, context, chosen, dtypes, shapes)
    if is_plain:
        tidy(edit, with_initializers)
    else:
        _prune(edit, with_initializers)
    module.held = {node for node in module.held if node.alive}
    module.pinned |= module.held
    edit.count("nodes removed", max(before - module.node_count, 0))
    if not is_plain:
        edit.note(
            "kept what the model's signatures, saver and collections need. To keep only what "
            "the outputs need, run `freeze`"
        )


def cut_at_inputs(edit: Editor, context: Context) -> None:
    """In a plain graph, put placeholders at the inner tensors that the caller named as inputs.

    It never refuses: an input that cannot be cut stays as it is.
    """
    module = edit.module
    named = (value for key, value in module.inputs.items() if key not in module.inferred_inputs)
    chosen = [v for v in dict.fromkeys(named) if v.node.op not in ops.FEEDABLE and not _is_cut(v)]
    if chosen and context.model.kind is Kind.GRAPH:
        problems = _problems(module, chosen, {})
        if _cut(edit, context, [value for value in chosen if value not in problems], {}, {}):
            _prune(edit, with_initializers=True)


def cut_points(module: Module) -> set[Value]:
    """The inputs above which `extract` keeps nothing."""
    return {v for v in module.inputs.values() if _is_cut(v) or _wants_cut(v)}


def _is_cut(value: Value) -> bool:
    node = value.node
    if node.op == "IdentityN" and not node.controls:
        fed = node.graph.module.fed
        return all(v.node.op in ops.PLACEHOLDERS and v not in fed for v in node.inputs)
    return node.op in ops.PLACEHOLDERS


def _wants_cut(value: Value) -> bool:
    """A default is worth keeping, unless it brings an input pipeline with it."""
    if value.node.op == "PlaceholderWithDefault":
        return bool(likely.likely_inputs(value.node.inputs, value.node.graph.module.fed, False))
    return not _is_cut(value)


def _problems(
    module: Module, values: Collection[Value], dtypes: Mapping[Value, DType]
) -> dict[Value, str]:
    """Why each of `values` that cannot be a placeholder cannot."""
    found: dict[Value, str] = {}
    loops, guards = frames.Frames(), frames.guards(module.main) if values else {}
    for value in values:
        actual, told = value.dtype, dtypes.get(value)
        if loop := loops.of(value.node):
            found[value] = (
                f"a cut at '{value.name}' would split the loop '{loop[-1]}'. Cut before its "
                "Enter nodes or at its Exit nodes."
            )
        elif actual is None and told is None:
            found[value] = (
                f"the dtype of '{value.name}' is unknown. Give it with "
                f'strip_unused_nodes(name="{value.name}", type_for_name=...).'
            )
        elif actual is not None and not actual.is_data:
            found[value] = f"'{value.name}' is a {actual} handle, which cannot be fed."
        elif actual is not None and told is not None and told.base != actual.base:
            found[value] = (
                f"'{value.name}' is {actual.base}, so its placeholder cannot be {told}. Leave "
                "the type out: it is inferred."
            )
        elif conditions := endpoints.conditions_of(value, guards):
            # A placeholder is always live, so a Merge would see both branches.
            reached = traversal.downstream(value.users)
            for output in module.outputs.values():
                own = endpoints.conditions_of(output, guards)
                if output.node in reached and not conditions <= own:
                    found[value] = (
                        f"a cut at '{value.name}' would split a cond, since it is inside a branch "
                        f"and '{output.name}' is not. Cut before the Switch or at the Merge."
                    )
    return found


def _cut(
    edit: Editor,
    context: Context,
    values: list[Value],
    dtypes: Mapping[Value, DType],
    shapes: Mapping[Value, Shape],
) -> bool:
    """Put placeholders in the place of `values`, and say whether there were any."""
    if not values:
        return False
    module, model = edit.module, context.model
    ends = {value.node for value in (*values, *module.outputs.values())}
    guessed = {v.node for key, v in module.inputs.items() if key in module.inferred_inputs}
    roots: list[Node | Value] = [*module.outputs.values(), *(module.pinned - ends - guessed)]
    if model.kind is Kind.GRAPH:
        _loosen_controls(edit, roots, values)
    needed = traversal.upstream(roots, set(values))
    _drop_guesses(module, needed)
    claimed = _claimed(model)
    by_node: dict[Node, list[Value]] = {}
    for value in values:
        if value.node in claimed:
            edit.warn(
                f"did not cut at '{value.name}': a signature, the saver or a collection needs "
                "it to be computed. Run `freeze`, which cuts there"
            )
        elif value.node in needed:
            edit.skip(value.node, "it must still run, for an output that is not fed")
        elif value in module.fed:
            by_node.setdefault(value.node, []).append(value)
    fed = [value for group in by_node.values() for value in group]
    inferred = endpoints.shapes_of(fed, context.env)
    for value in fed:
        if value in shapes and not endpoints.shapes_agree(shapes[value], inferred[value]):
            edit.warn(
                f"'{value.name}' had the shape {endpoints.shape_text(inferred[value])}, and now "
                f"has {endpoints.shape_text(shapes[value])}"
            )
    edit.forget_shapes(v.node for v in fed if v in shapes and shapes[v] != inferred[v])
    for node, group in by_node.items():
        specs = {v.port: (v.dtype or dtypes[v], shapes.get(v, inferred[v])) for v in group}
        _make_feedable(edit, node, specs)
    edit.count("inputs cut", len(fed))
    return bool(fed)


def _make_feedable(edit: Editor, node: Node, specs: Mapping[int, tuple[DType, Shape]]) -> None:
    for control in list(node.controls):
        edit.remove_control(node, control)
    edit.remove_attr(node, "_class")
    node.proto.ClearField("experimental_type")
    if list(specs) == [0]:
        edit.rewrite(node, "Placeholder", [], dtype=specs[0][0].base, shape=specs[0][1])
        return
    # A Placeholder has only port 0, so an IdentityN keeps `node:1` a name that can be fed.
    sources = {
        port: edit.add(
            "Placeholder", near=node, name=f"{node.name}/input_{port}", dtype=kind.base, shape=shape
        ).out
        for port, (kind, shape) in sorted(specs.items())
    }
    last = max(sources)
    edit.rewrite(node, "IdentityN", [sources.get(p, sources[last]) for p in range(last + 1)])


def _claimed(model: Model) -> dict[Node, None]:
    """The nodes that must run for a signature, the saver or a collection to work."""
    graph, others = model.module.main, set(model.module.held)
    claimed: dict[Node, None] = {}
    for ends in model.signatures.values():
        names = (ends.inputs.values(), ends.outputs.values())
        fed, fetched = (
            {graph.value(n) for n in side if meta_graph.node_name(n) in graph.by_name}
            for side in names
        )
        claimed |= traversal.upstream(fetched, fed)
        others -= {value.node for value in fed | fetched}
    return claimed | traversal.upstream(others)


def _loosen_controls(edit: Editor, roots: list[Node | Value], cuts: list[Value]) -> None:
    """Drop the control edges that would keep alive what lies above the cut."""
    module, fed = edit.module, set(cuts)
    anchors = _anchors(module, roots)
    essential = _walk_up(roots, fed, anchors)
    above = traversal.upstream(value.node for value in cuts)
    named = {value for key, value in module.inputs.items() if key not in module.inferred_inputs}
    driven = traversal.downstream(node for node in above if likely.is_source(node.op))
    lost = [node for node in above if node in driven] + [value.node for value in cuts]
    stale = {node for node in lost if node not in essential}
    pending = list(stale)
    while pending:
        node = pending.pop()
        followers = [user for user, slot in node.uses if user.inputs[slot] not in named]
        for follower in followers + (list(node.dependents) if node in anchors else []):
            if follower not in stale and follower not in essential:
                stale.add(follower)
                pending.append(follower)
    running = traversal.upstream(roots, fed)
    for node in running:
        if node in stale and node.has_effects and _shares_state(node, essential):
            edit.skip(node, "it is above the cut, but changes state that the outputs read")
            return
    for node in [node for node in running if node not in stale]:
        for control in [control for control in node.controls if control in stale]:
            edit.remove_control(node, control)
            edit.count("control edges across the cut dropped")


def _anchors(module: Module, roots: list[Node | Value]) -> set[Node]:
    """The nodes whose control edges decide whether, or how often, their dependents run."""
    if not module.main.has(*ops.V1_CONTROL_FLOW):
        return set()
    guards, loops = frames.guards(module.main), frames.Frames()
    ends = [root if isinstance(root, Value) else root.out for root in roots]
    wanted = [endpoints.conditions_of(end, guards) for end in ends if end not in module.fed]
    # When every output lies in one branch, that branch is all that is being kept.
    settled = frozenset.intersection(*wanted) if wanted else frozenset()
    return {n for n in module.main if loops.of(n) or not guards.get(n, settled) <= settled}


def _walk_up(roots: Iterable[Node | Value], fed: set[Value], anchors: set[Node]) -> set[Node]:
    """The nodes that the values of `roots` depend on."""
    pending = [r if isinstance(r, Node) else r.node for r in roots if r not in fed]
    seen = set(pending)
    while pending:
        node = pending.pop()
        sources = [value.node for value in node.inputs if value not in fed]
        for source in sources + [control for control in node.controls if control in anchors]:
            if source not in seen:
                seen.add(source)
                pending.append(source)
    return seen


def _shares_state(node: Node, readers: set[Node]) -> bool:
    handles = [v for v in node.inputs if v.dtype and (v.dtype.is_ref or v.dtype == RESOURCE)]
    return any(
        source in readers and not source.inputs and source.op != "Const" and source.op != "NoOp"
        for source in traversal.upstream(handles, controls=False)
        if not likely.is_source(source.op)
    )


def _drop_guesses(module: Module, needed: Collection[Node]) -> None:
    """An input that nobody named goes, if only a dropped control edge led to it."""
    for key in [key for key in module.inputs if key in module.inferred_inputs]:
        value = module.inputs[key]
        is_read = value in module.outputs.values() or any(user in needed for user in value.users)
        if not is_read and value.node not in needed:
            endpoints.drop_input(module, value)


def tidy(edit: Editor, with_initializers: bool = False) -> None:
    """Drop the control edges that order nothing, and whatever is then not needed."""
    if any(node.controls for graph in edit.module.graphs for node in graph):
        pruning.prune(edit, _initializers(edit.module) if with_initializers else ())
        control_edges.simplify(edit)
    _prune(edit, with_initializers)


def _prune(edit: Editor, with_initializers: bool) -> None:
    module = edit.module
    kept = _initializers(module) if with_initializers else []
    # Nothing depends on an initializer, so later steps would drop one that is not pinned.
    module.incidental.update(kept)
    module.pinned.update(kept)
    edit.count("initializers kept", len(kept))
    pruning.prune(edit)


def _initializers(module: Module) -> list[Node]:
    if not module.main.nodes_where(lambda op: op in ops.VARIABLES or "HashTable" in op):
        return []
    needed = traversal.upstream(traversal.roots_of(module.main))
    return [node for node in pruning.initializers(needed) if node not in needed]
