"""Steps of a model that is wide enough for a GPU's split, warp-specialised and fused products."""

import pytest
import torch

import tilewright as tw
from tests.serving.models import random_prompts, reference_logits, save_model, serve
from tilewright.serving import Engine

WIDE = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 4}


@pytest.mark.gpu
@pytest.mark.parametrize(("quantize", "kv_dtype", "error"), [(None, None, 0.03), ("int4", "float8", 0.1)])
def test_each_class_of_rows_follows_transformers(tmp_path, quantize, kv_dtype, error):
    model = save_model(tmp_path, **WIDE, head_dim=128)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_((layer.weight * 5 * layer.in_features**-0.5).bfloat16())
    model.save_pretrained(tmp_path)
    for name, layer in model.named_modules():
        if quantize and isinstance(layer, torch.nn.Linear):
            packed = tw.ops.quantize(layer.weight.cuda(), "int8" if name == "lm_head" else quantize)
            layer.weight.copy_(packed.dequantize())
    options = {"quantize": quantize, "kv_dtype": kv_dtype, "max_batch": 24, "max_step_tokens": 192}
    engine = Engine.from_pretrained(tmp_path, "cuda", "bfloat16", num_pages=64, prefix_cache=False, **options)
    for lengths in ([100], [40, 3, 9], [7] * 24):
        for request in serve(engine, random_prompts(*lengths), 5):
            wanted = reference_logits(model, request)
            assert (torch.stack(request.logits).cpu() - wanted).norm() / wanted.norm() < error
