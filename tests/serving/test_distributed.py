import pytest

from tests.serving.models import SIZES, save_model, torchrun
from tilewright.serving import Engine, ModelError
from tilewright.serving.config import ModelConfig


@pytest.mark.sweep
def test_three_ranks_agree_with_one_process(tmp_path):
    save_model(tmp_path / "biased", attention_bias=True, mlp_bias=True)
    save_model(tmp_path / "one_kv_head", num_key_value_heads=1)
    output = torchrun(3, "tests.serving.ranks", tmp_path / "biased", tmp_path / "one_kv_head")
    assert output.count("agrees") == 3


def test_what_cannot_be_shared():
    with pytest.raises(ModelError, match=r"3 KV heads .* do not divide among 2 ranks"):
        ModelConfig.read(SIZES).shard(2)
    with pytest.raises(ModelError, match="needs torchrun"):
        Engine.from_config(SIZES, tensor_parallel=True)
