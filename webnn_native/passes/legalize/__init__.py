"""Passes that rewrite a graph into what a target's kernels can run."""
