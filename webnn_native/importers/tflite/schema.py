"""The numbers that TFLite's schema gives to operators, types and options. A test compares them with LiteRT's."""

_OPERATORS = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP FLOOR
    FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC
    LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH
    SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER
    BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM
    ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE
    TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK
    LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL
    FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL
    REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND
    HARD_SWISH IF WHILE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM
    BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS
    HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE
    ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU
    DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2
    UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE
    STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_RESHAPE STABLEHLO_CLAMP STABLEHLO_CONCATENATE
    STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE
    STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_LOG
    STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_RSQRT
    STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT
    STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA STABLEHLO_DOT_GENERAL
    STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER STABLEHLO_TRANSPOSE DILATE
    STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT STABLEHLO_CASE
"""
_TYPES = """
    float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64 resource variant
    uint32 uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2
"""
OPERATORS = dict(enumerate(_OPERATORS.split()))
TYPES = dict(enumerate(_TYPES.split()))

# For each member of the union BuiltinOptions that is read: its fields in order, each with its `struct` format. `[` is
# a vector of int32, `s` a string, and `-` a field that is skipped.
OPTIONS = {
    1: "padding:b stride_w:i stride_h:i activation:b dilation_w:i dilation_h:i",  # Conv2D
    2: "padding:b stride_w:i stride_h:i depth_multiplier:i activation:b dilation_w:i dilation_h:i",  # DepthwiseConv2D
    5: "padding:b stride_w:i stride_h:i filter_width:i filter_height:i activation:b",  # Pool2D
    8: "activation:b weights_format:b keep_num_dims:?",  # FullyConnected
    9: "beta:f",  # Softmax
    10: "axis:i activation:b",  # Concatenation
    11: "activation:b",  # Add
    12: "activation:b",  # L2Norm
    13: "radius:i bias:f alpha:f beta:f",  # LocalResponseNormalization
    15: "- - align_corners:? half_pixel_centers:?",  # ResizeBilinear
    17: "new_shape:[",  # Reshape
    19: "block_size:i",  # SpaceToDepth
    21: "activation:b",  # Mul
    23: "axis:i batch_dims:i",  # Gather
    27: "keep_dims:?",  # Reducer
    28: "activation:b",  # Sub
    29: "activation:b",  # Div
    30: "squeeze_dims:[",  # Squeeze
    32: "begin_mask:i end_mask:i ellipsis_mask:i new_axis_mask:i shrink_axis_mask:i offset:?",  # StridedSlice
    35: "num_splits:i",  # Split
    49: "padding:b stride_w:i stride_h:i activation:b",  # TransposeConv
    58: "min:f max:f num_bits:i narrow_range:?",  # FakeQuant
    59: "values_count:i axis:i",  # Pack
    61: "axis:i",  # OneHot
    64: "num:i axis:i",  # Unpack
    71: "activation:b cell_clip:f proj_clip:f time_major:?",  # UnidirectionalSequenceLSTM
    74: "align_corners:? half_pixel_centers:?",  # ResizeNearestNeighbor
    75: "alpha:f",  # LeakyRelu
    77: "mode:b",  # MirrorPad
    79: "num_splits:i",  # SplitV
    87: "seq_dim:i batch_dim:i",  # ReverseSequence
    92: "then_subgraph_index:i else_subgraph_index:i",  # If
    93: "cond_subgraph_index:i body_subgraph_index:i",  # While
    94: "block_size:i",  # DepthToSpace
    101: "adj_x:? adj_y:?",  # BatchMatMul
    102: "exclusive:? reverse:?",  # Cumsum
    103: "init_subgraph_index:i",  # CallOnce
    111: "container:s shared_name:s",  # VarHandle
    116: "approximate:?",  # Gelu
}
COMPOSITE_OPTIONS = 21  # In the union BuiltinOptions2.
