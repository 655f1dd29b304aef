import os

import pytest
import torch

from support import serving


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("LAKEMILL_SERVE_", "LAKEMILL_SYNC_"))]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On tiny models, more threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    return serving.save(serving.tiny_model(), tmp_path_factory.mktemp("llama"))
