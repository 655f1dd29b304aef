import pytest

from support.inspection import tiny_model


@pytest.fixture(params=["gpt2", "llama"])
def pair(request):
    return tiny_model(request.param)
