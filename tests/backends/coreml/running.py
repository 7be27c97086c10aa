"""Builds and runs one function of named inputs."""

import webnn_native as webnn


def on_core_ml(**options):
    return webnn.create_context(**{"backend": "coreml", "device": "cpu", "fallback": False} | options)


def build(context, make, **feeds):
    b = webnn.MLGraphBuilder(context)
    return b.build({"y": make(b, *(b.input(name, feed.shape, feed.dtype) for name, feed in feeds.items()))})


def run(context, make, **feeds):
    return context.compute(build(context, make, **feeds), feeds)["y"]
