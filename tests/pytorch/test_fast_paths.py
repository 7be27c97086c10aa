import pytest
import torch
from torch import nn

from webnn_native.pytorch.fast_paths import expand_fast_paths

from .eager import assert_close


@pytest.mark.filterwarnings("ignore:.*mask")
def test_the_fused_kernels_of_inference_in_plain_operators():

    def plain(graph, _):
        assert "torch._native_multi" in graph.code or "torch._transformer_encoder" in graph.code
        expand_fast_paths(graph)
        assert "torch._native_multi" not in graph.code and "torch._transformer_encoder" not in graph.code
        return graph

    x, causal, padding = torch.randn(2, 5, 16), torch.ones(5, 5).triu(1).bool(), torch.arange(10).view(2, 5) > 7
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True, norm_first=True).eval()

    def fused(x):
        found = layer.self_attn
        weights = found.in_proj_weight, found.in_proj_bias, found.out_proj.weight, found.out_proj.bias
        return torch._native_multi_head_attention(x, x, x, 16, 2, *weights, padding, True, True, 1)

    with torch.no_grad():
        for masks in ((causal, None), (None, padding), (causal, padding)):
            assert_close(torch.compile(layer, backend=plain)(x, *masks), layer(x, *masks))
        assert_close(torch.compile(fused, backend=plain)(x), fused(x))
