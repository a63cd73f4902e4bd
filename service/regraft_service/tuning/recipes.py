"""A candidate, as the parts of its pipeline."""

from __future__ import annotations

from dataclasses import dataclass, replace

from regraft_service.formats.model import Kind, Model

LARGEST_FROZEN = 3 << 29
"""Safely under protobuf's 2 GiB."""


@dataclass(frozen=True)
class Recipe:
    name: str
    exact: str = ""
    """The first steps, whose result other candidates share."""
    lossy: str = ""
    has_floats: bool = True
    """Whether any layer's weights are wider than int8."""
    uses_xla: bool = False
    signature: str = ""
    """If the frozen model is to become a SavedModel again, the name of its signature."""
    is_frozen: bool = False
    """Whether that SavedModel keeps its weights as constants. TensorFlow then takes over ten
    times their size to load it."""
    decodes_at_load: bool = False

    @property
    def is_lossy(self) -> bool:
        return bool(self.lossy)

    @property
    def label(self) -> str:
        return self.name + ", frozen" * self.is_frozen + ", with XLA" * self.uses_xla

    @property
    def rest(self) -> str:
        """The steps after `exact`."""
        steps = [self.lossy, "compile_with_xla" * self.uses_xla]
        steps.append("record_requirements" * any(steps))
        if self.signature:
            thaw = "thaw" + "(decode_at_load=true)" * self.decodes_at_load
            steps.append("wrap_saved_model" if self.is_frozen else thaw)
        if self.signature not in ("", "serving_default"):
            steps.append(f'rename_signature(old=serving_default, new="{self.signature}")')
        return " ".join(filter(None, steps))

    @property
    def pipeline(self) -> str:
        return f"{self.exact} {self.rest}".strip()

    def packaged_like(self, model: Model) -> Recipe:
        is_saved = model.kind is Kind.SAVED_MODEL
        return replace(self, signature=(model.signature or "serving_default") * is_saved)

    def stored(self, frozen: bool) -> Recipe:
        return replace(self, is_frozen=frozen and bool(self.signature))

    def with_xla(self) -> Recipe:
        return replace(self, uses_xla=True)
