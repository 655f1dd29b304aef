"""A key that a later release adds changes no fingerprint until somebody sets it."""

from dataclasses import make_dataclass

import pytest
from pydantic import Field, create_model

from lakemill.config import Config
from lakemill.config.hashed_keys import ALWAYS_HASHED
from lakemill.config.section import Section
from lakemill.registry.retraining import continues_from
from lakemill.storage.artifacts import Champion, Tokenized
from lakemill_etl.readers.rows import ReadOptions

BASE = {"name": "p", "sources": [{"name": "docs", "path": "/lake"}]}
HASHED_SECTIONS = ["curate", "tokenizer", "model", "train", "parallel", "evaluate", "gate", "cluster", "kubernetes"]


class Quality(Section):
    min_score: float = 0.5
    model: str | None = None


def extended(section, **fields):
    return create_model(section.__name__, __base__=section, **fields)


def later_config():
    """The config of an imagined release, with new keys in every section, nested ones too."""
    new = {"flag": (bool, False), "quality": (Quality, Quality()), "in_": (list[int], Field([], alias="in"))}
    sections = {name: extended(Config.model_fields[name].annotation, **new) for name in HASHED_SECTIONS}
    gopher = extended(sections["curate"].model_fields["gopher"].annotation, **new)
    sections["curate"] = extended(sections["curate"], gopher=(gopher, gopher()))
    return extended(Config, **{name: (section, section()) for name, section in sections.items()})


@pytest.mark.parametrize("name", HASHED_SECTIONS)
def test_a_new_key_is_hashed_only_when_it_differs_from_its_default(name):
    def hashed(**values):
        return getattr(later_config().model_validate(BASE | {name: values}), name).hashed()

    today = getattr(Config.model_validate(BASE), name).hashed()
    assert hashed() == hashed(flag=False, quality={"min_score": 0.5}) == today
    assert hashed(flag=True) == today | {"flag": True}
    assert hashed(**{"in": [1]}) == today | {"in": [1]}
    assert hashed(quality={"min_score": 0.9}) == today | {"quality": {"min_score": 0.9}}


@pytest.mark.parametrize("name", HASHED_SECTIONS)
def test_the_first_releases_keys_are_hashed_even_at_their_defaults(name):
    section = getattr(Config.model_validate(BASE), name)
    assert section.hashed().keys() == {key.rstrip("_") for key in ALWAYS_HASHED[type(section).__name__]}


def test_an_upgraded_pipeline_continues_from_its_champion_until_a_new_model_key_is_set():
    data = Tokenized(tokenizer="t", eod_id=0, vocab_size=1, shards=[])
    champion = Champion(version=1, recipe=Config.model_validate(BASE).recipe(), model_id="m", export="e", data=data)
    values = BASE | {"retrain": {"mode": "continue"}}
    assert later_config().model_validate(values).recipe() == champion.recipe
    assert continues_from(champion, later_config().model_validate(values))
    assert not continues_from(champion, later_config().model_validate(values | {"model": {"flag": True}}))


def test_a_new_reading_option_has_no_file_read_again_until_it_is_set():
    later = make_dataclass("Later", [("quoting", bool, True)], bases=(ReadOptions,), frozen=True)
    assert later().content_id == ReadOptions().content_id != later(quoting=False).content_id
    assert later(text_field="body").content_id == ReadOptions(text_field="body").content_id != later().content_id
