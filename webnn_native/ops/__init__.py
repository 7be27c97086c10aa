"""The operators, a file a family: each method holds its own validation and shape inference."""

from .activation import ActivationOps
from .arithmetic import ArithmeticOps
from .convolution import ConvolutionOps
from .indexing import IndexingOps
from .logical import LogicalOps
from .low_precision import LowPrecisionOps
from .matrix import MatrixOps
from .movement import MovementOps
from .normalization import NormalizationOps
from .operand import MLOperand
from .pooling import PoolingOps
from .private import PrivateOps
from .quantization import QuantizationOps
from .recurrent import RecurrentOps
from .reduction import ReductionOps
from .transformer import TransformerOps

__all__ = ["OPERATORS", "Builder", "MLOperand"]


class Builder(
    ActivationOps,
    ArithmeticOps,
    ConvolutionOps,
    IndexingOps,
    LogicalOps,
    LowPrecisionOps,
    MatrixOps,
    MovementOps,
    NormalizationOps,
    PoolingOps,
    PrivateOps,
    QuantizationOps,
    RecurrentOps,
    ReductionOps,
    TransformerOps,
):
    """Every operator, without a context. Users, importers and decompositions all make nodes through it."""


OPERATORS = tuple(sorted(name for family in Builder.__bases__ for name in vars(family) if not name.startswith("_")))
