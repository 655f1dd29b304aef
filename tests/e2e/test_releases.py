"""What each release promised still holds. Additions pass; a removal or a change fails.

The files in `releases/` come from the released code, by `tests/pin_release.py`. Never edit them to pass.
"""

import json

import pytest

from support.release.code import RELEASES, Code
from support.release.pins import collect, pin_file

pytestmark = pytest.mark.parametrize("version", RELEASES)


@pytest.fixture(scope="module")
def present(tmp_path_factory):
    return collect(Code.present(tmp_path_factory.mktemp("code")), tmp_path_factory.mktemp("pipelines"))


def broken(present, version, section):
    pinned, found = json.loads(pin_file(version).read_text())[section], present[section]
    assert pinned
    return [
        f"{name}: was {fact!r}, is {repr(found[name]) if name in found else 'gone'}"
        for name, fact in pinned.items()
        if name not in found or found[name] != fact
    ]


def test_the_same_text_and_settings_give_the_released_fingerprints(present, version):
    assert broken(present, version, "fingerprints") == []


def test_commands_keep_their_flags_arguments_and_defaults(present, version):
    assert broken(present, version, "commands") == []


def test_config_keys_keep_their_types_and_defaults(present, version):
    assert broken(present, version, "config") == []


def test_commands_keep_their_json_fields(present, version):
    assert broken(present, version, "json") == []


def test_the_server_keeps_its_routes_fields_and_metrics(present, version):
    assert broken(present, version, "http") == []


def test_public_python_names_keep_their_signatures(present, version):
    assert broken(present, version, "python") == []
