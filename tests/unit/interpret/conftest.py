import pytest
import torch

from support.inspection import tiny_model


@pytest.fixture(params=["gpt2", "llama"])
def pair(request):
    return tiny_model(request.param)


@pytest.fixture(autouse=True)
def _one_thread():
    """Tensors this small gain nothing from threads, and lose much to them on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
