"""From a graph or a model to executables, for whatever shapes its inputs have."""
