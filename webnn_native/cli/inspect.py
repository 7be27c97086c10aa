"""Show a model's inputs, outputs, operators, weights and metadata, and what each backend would do with it."""

import argparse

from ..ir.data_types import Array
from ..model import Model
from ..tools.inputs import made_up_inputs
from ..tools.inspection import Inspection
from . import options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser)
    options.add_output(parser, "--json", "FILE", "save the results")


def run(args: argparse.Namespace) -> int:
    def inputs_for(model: Model) -> dict[str, Array]:
        given = options.inputs_are_given(args)
        return options.load_inputs(args, model) if given else made_up_inputs(model.inputs, dict(args.dim))

    source = options.load_source(args)
    with options.blaming_the_file():
        inspection = Inspection(source, inputs_for)
        print(inspection)
        if args.json:
            inspection.save(args.json)
    return 0
