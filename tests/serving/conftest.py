import pytest

from tests.serving.models import save_model


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A checkpoint's folder, and transformers' model of it."""
    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_model(folder)
