"""Passes from graph to graph, shared by every backend."""
