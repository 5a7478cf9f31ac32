"""The order of the passes."""

import numpy as np

from tensorcore.graph.ir import Graph
from tensorcore.graph.passes import attention, binary, elementwise, epilogues, folding, patterns, views
from tensorcore.graph.passes.rewriting import rewrite_graph


def optimize_graph(graph: Graph, dtype: np.dtype) -> Graph:
    """Return the graph to lower for activations of `dtype`. Raise ValueError if its weights overflow that type."""
    if any(getattr(getattr(node.operator, "layer", node.operator), "final_steps", ()) for node in graph.list_nodes()):
        raise ValueError("a layer has final_steps, which only the last pass may add")
    graph = binary.recognize_binary_layers(graph)
    rules = [
        folding.fold_constants,
        views.merge_views,
        views.hoist_view_above_linear,
        views.sink_permute_below_function,
        attention.recognize_attention,
        attention.simplify_mask,
        patterns.recognize_silu,
        patterns.fuse_zero_padding,
        folding.fold_channel_scale,
        folding.fold_channel_shift,
        patterns.fuse_projection_shortcut,
        epilogues.fuse_residual,
        epilogues.fuse_activation,
    ]
    if dtype == np.float16 and not binary.find_fp32_nodes(graph):
        rules.append(patterns.fuse_stem)
    if dtype == np.float32:
        rules.append(patterns.fuse_pool)
    # These come last, because their results would hide matches from the other rules.
    last_rules = [views.drop_broadcasts, elementwise.fuse_expressions, patterns.convert_flattened_linear]
    graph = rewrite_graph(rewrite_graph(graph, rules), last_rules)
    folding.check_weight_range(graph, dtype)
    return graph
