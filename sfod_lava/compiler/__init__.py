"""Named passes from a graph to a lowered graph, hardware limits and core mapping."""
