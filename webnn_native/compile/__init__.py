"""From a graph to an executable: the order of passes, placement, builds for each shape, and choosing a backend."""
