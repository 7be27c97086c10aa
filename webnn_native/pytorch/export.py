"""`load_torch`: a PyTorch module as a `Model`."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..context import MLContext, create_context
from ..errors import NotSupportedError
from ..loading import check_context
from ..model import Model
from ..ops.call import Call
from ..sources import open_source

if TYPE_CHECKING:
    import torch

    from .traced_sizes import Arguments


def load_torch(
    module: torch.nn.Module,
    example_inputs: Sequence[Any] | Mapping[str, Any] = (),
    context: MLContext | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Mapping[str, Any] | Sequence[Any] | None = None,
) -> Model:
    """Export a PyTorch module, with its weights as they are now, to run on `context` (a default one, if None).

    `example_inputs` are the arguments of `forward`: a tuple of positional ones, or a mapping of keyword ones. To give
    both, put the second in `kwargs`. The model's inputs get their names. Their shapes are fixed, but for the axes in
    `dynamic_shapes`, which is as `torch.onnx.export` takes it: `({0: "batch"},)`. The outputs are named after the keys
    or fields of the result, or else `output`, or `output_0`, `output_1` and so on.

    Raises `NotSupportedError` for a module that PyTorch cannot export, that changes its inputs or its own state, or
    that takes another path at another size of a dynamic axis.
    """
    call = Call(None, "load_torch", "")
    check_context(call, context)
    if missing := [name for name in ("torch", "onnxscript") if importlib.util.find_spec(name) is None]:
        raise NotSupportedError(f"{' and '.join(missing)} must be installed: pip install 'webnn-native[torch]'")
    import torch

    from .onnx_program import enforce_limits, name_outputs, serialize
    from .traced_sizes import TracedSizes

    if not isinstance(module, torch.nn.Module):
        call.fail(f"module must be a torch.nn.Module; got {type(module).__name__}")
    if not isinstance(example_inputs, tuple | list | Mapping):
        call.fail(
            f"example_inputs must be a tuple of tensors, such as (x,), or a dict; got {type(example_inputs).__name__}"
        )
    if not isinstance(kwargs, Mapping | None):
        call.fail(f"kwargs must be a dict; got {type(kwargs).__name__}")
    args, keywords = ((), example_inputs) if isinstance(example_inputs, Mapping) else (tuple(example_inputs), {})
    # Copies, since the exporter would take one tensor that is passed twice for one input.
    args, keywords = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda tensor: tensor.detach().clone(), (args, dict(**keywords, **(kwargs or {})))
    )
    # With gradients on, the exporter's passes choose different kernels for attention with a learned bias, and fail.
    with _quiet_exporter(), torch.no_grad():
        program = _export(module, (args, keywords), dynamic_shapes)
        sizes = TracedSizes(program.exported_program, (args, keywords), dynamic_shapes)
        if wider := sizes.wider_example():
            with contextlib.suppress(NotSupportedError):  # Then the module does need a size of 1.
                program = _export(module, wider, dynamic_shapes)
                sizes = TracedSizes(program.exported_program, wider, dynamic_shapes)
        sizes.check(module)
        enforce_limits(program, list(sizes.limits(module)))
        name_outputs(program)
        content = serialize(program)
    context = context or create_context()
    return Model(open_source(content, None, context), context)


def _export(module: torch.nn.Module, arguments: Arguments, dynamic_shapes: Any) -> torch.onnx.ONNXProgram:
    import torch

    from .translations import TRANSLATIONS

    try:
        program = torch.onnx.export(
            module,
            arguments[0],
            kwargs=arguments[1],
            dynamo=True,
            dynamic_shapes=dynamic_shapes,
            custom_translation_table=TRANSLATIONS,
            optimize=False,  # Its rewrites match constants loosely: `x + 1e-9` becomes `x`.
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        # Its own message is a page of advice on reporting bugs to PyTorch.
        cause = error.__cause__ or error
        raise NotSupportedError(f"PyTorch cannot export {type(module).__name__} to ONNX: {cause}") from error
    signature = program.exported_program.graph_signature
    if changed := [*signature.buffers_to_mutate.values(), *signature.user_inputs_to_mutate.values()]:
        raise NotSupportedError(
            f"{type(module).__name__} changes {changed} in place, which a model cannot do. "
            "If it is in training mode, call its eval() first"
        )
    return program


@contextlib.contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It logs each optional package that it lacks and each rewrite that it skips, and trips over deprecations."""
    with contextlib.ExitStack() as restoring, warnings.catch_warnings():
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            restoring.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", "# The axis name")  # Of each name that two inputs share.
        warnings.filterwarnings("ignore", r"The tensor attributes? \S*_flat_weights")  # Of every nn.LSTM and nn.GRU.
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        yield
