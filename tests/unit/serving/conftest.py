import os

import pytest

from support import serving


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("LAKEMILL_SERVE_", "LAKEMILL_SYNC_"))]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    return serving.save(serving.tiny_model(), tmp_path_factory.mktemp("llama"))
