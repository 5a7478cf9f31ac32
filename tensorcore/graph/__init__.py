"""Networks as graphs: the IR, its builder, the PyTorch importer, the passes and the lowering to one plan."""

from tensorcore.lazy import make_lazy_attributes

__getattr__, __dir__ = make_lazy_attributes(
    __name__,
    {
        "BATCH": "sizes",
        "CompiledModel": "model",
        "Graph": "ir",
        "GraphBuilder": "builder",
        "UnsupportedOperationError": "ir",
    },
)
