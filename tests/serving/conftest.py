import pytest

from tests.serving.models import save_model, save_tokenizer
from tilewright.serving import Engine


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A checkpoint's folder, and transformers' model of it."""
    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_model(folder)


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """An engine with a tokenizer, and transformers' model of it."""
    folder = tmp_path_factory.mktemp("talker")
    model = save_model(folder, vocab_size=355)
    save_tokenizer(folder)
    return Engine.from_pretrained(folder, num_pages=60, max_batch=16, max_step_tokens=64), model
