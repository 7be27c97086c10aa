"""Saved results with chosen figures, so that no test depends on how long anything takes."""

import json
from pathlib import Path

MACHINE = {"system": "Linux-6", "processor": "Z1", "cores": 2, "python": "3.11", "packages": {"numpy": "2.4"}}
YARDSTICKS = {"arithmetic": 1e-4, "memory": 3e-3, "python": 1e-4}


def cost(seconds=0.02, noise=1.02, machine=1.0, **yardsticks):
    """`machine` is how many times as long everything takes."""
    estimate = {"seconds": seconds * machine, "low": seconds * machine / noise, "high": seconds * machine * noise}
    return {
        "cold": estimate,
        "warm": estimate,
        "clock": "processor",
        "yardsticks": {name: own * yardsticks.get(name, machine) for name, own in YARDSTICKS.items()},
        "mix": {"arithmetic": 0.9, "memory": 0.1, "python": 0},
    }


def row(backend="tflite", median=0.01, **changed):
    figures = {"peak_memory": 100 << 20, "fallback_share": 0, "on_device": 1, "error": 1e-6, "accuracy": 1e-6}
    state = {"off_device": [], "within_tolerance": True, "was_busy": False, "costs": {"run": cost()}}
    times = {"median": median, "median_interval": [median * 0.99, median * 1.01]}
    return {"backend": backend, "device": "cpu", "precision": "exact", **times, **figures, **state, **changed}


def model(name="m.onnx", shape=(1, 4), **changed):
    inputs = {"x": {"shape": shape, "data_type": "float32"}}
    return {"name": name, "original": name, "hash": name, "inputs": inputs, "inputs_hash": "0", **changed}


def result(*rows, kind="bench", processor="Z1", **changed):
    machine = MACHINE | {"processor": processor}
    return {"format_version": 2, "kind": kind, "machine": machine, "models": [model()], "results": rows, **changed}


def parity_row(backend="tflite", status="ok", op=None, label="", **changed):
    mismatch = op and {"op": op, "label": label, "cause": "operator", "details": [f"{label} is off"]}
    return {"backend": backend, "device": "cpu", "status": status, "mismatch": mismatch, "accuracy": 1e-6, **changed}


def suite_row(backend="tflite", **statuses):
    cases = [{"op": op, "data_type": "float32", "status": status, "detail": None} for op, status in statuses.items()]
    return {"backend": backend, "device": "cpu", "cases": cases}


def fell_back(op="erf", label="gelu/erf"):
    return [{"op": op, "count": 1, "reason": "fallback: it has no kernel", "labels": [label]}]


def save(**documents):
    for name, document in documents.items():
        Path(f"{name}.json").write_text(json.dumps(document))
