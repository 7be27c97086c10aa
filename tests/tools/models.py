"""Models from ONNX's text form."""

import onnx.parser

import webnn_native as webnn

from ..helpers import needs


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21, "mine" : 1]> test {text}')


def model_of(text, **options):
    return webnn.load(parsed(text), needs("reference"), **options)
