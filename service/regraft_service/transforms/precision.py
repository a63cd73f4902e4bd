"""Running the heavy ops in 16 bits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from tensorflow.core.framework.node_def_pb2 import NodeDef

from regraft_service.ir import attrs
from regraft_service.ir.dtypes import FLOAT16, FLOAT32, DType
from regraft_service.ir.editor import Editor
from regraft_service.ir.graph import Node, Value
from regraft_service.ir.journal import Promise
from regraft_service.pipeline.context import Context
from regraft_service.pipeline.registry import transform
from regraft_service.runtime.kernels import missing_kernel
from regraft_service.transforms.channels import LAYERS
from regraft_service.transforms.operands import Operand, narrowed
from regraft_service.transforms.recoding import Recipe, Recoder

_HEAVY = LAYERS | {"Einsum", "Conv"}
_LOOKUPS = ("Gather", "GatherV2")
# Safe between two heavy ops. All others stay in float32: they sum many terms, or need the range.
_LIGHT = frozenset(
    """BiasAdd Add AddV2 Sub Mul Neg Abs Maximum Minimum ClipByValue Relu Relu6 LeakyRelu Elu Selu
    Sigmoid Tanh Erf Erfc MaxPool MaxPoolV2 MaxPool3D Identity IdentityN StopGradient Reshape
    Squeeze ExpandDims Transpose ConcatV2 Concat Split SplitV Pack Unpack Slice StridedSlice Tile
    Pad PadV2 MirrorPad ReverseV2 DepthToSpace SpaceToDepth SpaceToBatchND BatchToSpaceND
    ResizeNearestNeighbor Shape""".split()
)


@dataclass(frozen=True)
class ConvertPrecision:
    dtype: Literal["float16", "bfloat16"]
    """`float16` has more digits; `bfloat16` has float32's range, and is the one for CPUs."""


@transform(promise=Promise.APPROXIMATE)
def convert_precision(edit: Editor, args: ConvertPrecision, context: Context) -> None:
    """Run convolutions, matrix products and embedding look-ups in 16 bits, with 16-bit weights.

    Light ops between them, such as biases, activations and reshapes, follow, so that few casts are
    needed. Inputs, outputs, variables, softmax, reductions, norms, divisions, powers, exp and log
    stay in float32, as does an op with no kernel for the type or with weights that do not fit it.
    Run `optimize` first, so that batch norms are gone. The result is faster only on hardware with
    instructions for the type.
    """
    casts = len(list(edit.nodes("Cast")))
    converter = _Narrower(edit, DType.of(args.dtype), context.env.device)
    for graph in edit.module.graphs:
        if graph.has(*_HEAVY, *_LOOKUPS):
            converter.recode(graph)
    edit.count("casts added", len(list(edit.nodes("Cast"))) - casts)
    if not edit.journal.edits:
        edit.warn("no float32 convolution or matrix product could be converted")


class _Narrower(Recoder):
    def __init__(self, edit: Editor, dtype: DType, device: str) -> None:
        super().__init__(edit, dtype.name)
        self.dtype, self.device = dtype, device
        self._encoded: dict[Value, Value] = {}
        self._fits: dict[Node, bool] = {}

    def recipe(self, node: Node) -> Recipe | None:
        is_heavy = node.op in _HEAVY or _is_embedding(node)
        if not is_heavy and node.op not in _LIGHT:
            return None
        slots = [slot for slot, dtype in enumerate(node.input_types or ()) if dtype == FLOAT32]
        floats = [node.inputs[slot] for slot in slots]
        if not floats or self.edit.is_fed(node) or not (is_heavy or self._follows(node, floats)):
            return None
        changed = self._narrow_attrs(node)
        if obstacle := self._obstacle(node, floats, changed):
            if is_heavy:
                self.edit.skip(node, obstacle)
            return None
        self.edit.count("converted", is_heavy)
        ports = [value.port for value in node.outputs if value.dtype == FLOAT32]
        before = node.inputs[0].node
        wanted = is_heavy or node.op == "Shape" or (node.op == "BiasAdd" and before.op in _HEAVY)
        return Recipe(dict.fromkeys(slots, self._encode), ports, changed, wanted=wanted)

    def _follows(self, node: Node, floats: list[Value]) -> bool:
        """Whether all that it reads is narrow already, so that no precise tensor is rounded."""
        data = floats[:1] if node.op == "BiasAdd" else [v for v in floats if not Operand.of(v)]
        return bool(data) and all(value in self.coded for value in data)

    def _narrow_attrs(self, node: Node) -> dict[str, Any]:
        assert node.signature is not None
        changed: dict[str, Any] = {}
        for name, definition in node.signature.attrs.items():
            if definition.type == "list(type)":
                changed[name] = [self.dtype if t == FLOAT32 else t for t in node.attr(name)]
            elif definition.type == "type" and node.attr(name) == FLOAT32:
                changed[name] = self.dtype
        return changed

    def _obstacle(self, node: Node, floats: list[Value], changed: dict[str, Any]) -> str | None:
        if not self._has_kernels(node, changed):
            return f"TensorFlow has no {self.dtype} kernel for it"
        for operand in filter(None, map(Operand.of, floats)):
            const = operand.path[-1]
            if const not in self._fits:
                self._fits[const] = narrowed(operand.array, self.dtype) is not None
            if not self._fits[const]:
                return f"its weights do not fit in {self.dtype}"
        return None

    def _has_kernels(self, node: Node, changed: dict[str, Any]) -> bool:
        """Whether the narrow op runs on every kind of device that the float32 one does."""
        assert node.signature is not None
        probe = Node(node.graph, NodeDef(attr=node.proto.attr), node.name, node.op)
        for name, value in changed.items():
            definition = node.signature.attrs[name]
            allowed = definition.allowed_values.list.type
            if allowed and self.dtype not in allowed:
                return False
            attrs.encode(value, definition.type, self.edit.module.weights, probe.proto.attr[name])
        if self.dtype == FLOAT16 and self.device == "cpu" and _needs_onednn(node):
            return False
        return all(
            missing_kernel(node, device) or not missing_kernel(probe, device)
            for device in ("CPU", "GPU")
        )

    def _encode(self, value: Value) -> Value:
        if value not in self._encoded:
            operand = Operand.of(value)
            if operand and not operand.is_abridged:
                array = operand.array.astype(self.dtype.numpy)
                name = f"{operand.path[-1].name}/{self.suffix}"
                self._encoded[value] = operand.restate(self.edit, array, name)
            else:
                self._encoded[value] = self._cast(value, self.dtype)
        return self._encoded[value]

    def decode(self, value: Value, recipe: Recipe) -> Value:
        return self._cast(value, FLOAT32)

    def _cast(self, value: Value, dtype: DType) -> Value:
        return self.edit.add("Cast", [value], near=value.node, DstT=dtype).out


def _is_embedding(node: Node) -> bool:
    table = Operand.of(node.inputs[0]) if node.op in _LOOKUPS else None
    return table is not None and len(table.shape) > 1 and not table.is_small


def _needs_onednn(node: Node) -> bool:
    """Whether only oneDNN runs it on a CPU. Few CPUs give oneDNN float16."""
    data_format = node.attr("data_format", "")
    is_channels_first = data_format.startswith(("NC", "CHANNELS_FIRST")) and node.op != "BiasAdd"
    return is_channels_first or (node.op != "Conv2D" and max(node.attr("dilations") or [1]) > 1)
