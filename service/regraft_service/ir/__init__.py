"""The graph, its tensors, the editor that changes it, and structural checks."""
