"""How documents are curated and tokenized."""

import os
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    model_serializer,
)

from lakemill.config.filters import Boilerplate, Fineweb, UrlBlocklist
from lakemill.config.filters import Gopher as Gopher
from lakemill.config.quality import Quality
from lakemill.config.section import Count, HubIdOrPath, Place, Positive, Section, Share, as_place, beside_config

PLAIN_TEMPLATE = "plain"


def _as_key(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _as_language(value: Any) -> Any:
    return "no" if value is False else value  # YAML reads Norwegian's code as a flag


def _import_path(value: str, info: ValidationInfo) -> str:
    module, _, function = value.rpartition(":")
    if not module or not function.isidentifier():
        raise ValueError("should be module:function or file.py:function")
    file = beside_config(module if module.endswith(".py") else f"{module.replace('.', '/')}.py", info)
    return f"{file}:{function}" if module.endswith(".py") or os.path.isfile(file) else value


def _plain_or_place(value: str, info: ValidationInfo) -> str:
    if "{{" in value or "{%" in value:
        raise ValueError("should be plain or a path. Save the template in a file, and name that")
    return value if value == PLAIN_TEMPLATE else as_place(value, info)


def _switched(value: Any) -> Any:
    return {} if value is True else None if value is False or value == "none" else value


Filters = Literal["none", "default", "gopher", "fineweb"]
Languages = list[Annotated[str, BeforeValidator(_as_language)]]
CustomFilters = list[Annotated[str, AfterValidator(_import_path)]]  # a file's path is absolute once validated
Switch = BeforeValidator(_switched)  # `true` stands for a section's defaults, and `false` for its absence


class Curate(Section):
    filters: Filters = "default"
    """The built-in rules: none, [those for clear junk](curation.md#the-default-filter), [Gopher's](curation.md#gopher)
    or [FineWeb's](curation.md#fineweb)."""
    gopher: Gopher = Gopher()
    """The limits of [`filters: gopher`](curation.md#gopher). `null` turns a limit off."""
    fineweb: Fineweb = Fineweb()
    """The limits of [`filters: fineweb`](curation.md#fineweb). `null` turns a limit off."""
    blocklist: Annotated[UrlBlocklist | None, Switch] = None
    """Drop documents [by their address](curation.md#blocking-urls)."""
    languages: Languages = []
    """Keep only these [languages](curation.md#languages), as ISO 639 codes such as `[en, de]`. Empty keeps all."""
    custom_filters: CustomFilters = []
    """[Your own filters](curation.md#your-own-filters), each as `module:function` or `file.py:function`."""
    quality: Annotated[Quality | None, Switch] = None
    """A [filter that learns](quality.md) from examples of good and bad text."""
    boilerplate: Annotated[Boilerplate | None, Switch] = None
    """Remove the [passages that many documents repeat](boilerplate.md): `true`, or the keys below."""
    dedup: Literal["none", "exact", "near"] = "near"
    """Drop documents whose text is equal (`exact`), or also [nearly equal](curation.md#duplicates) (`near`), across all
    sources."""
    redact_pii: bool = False
    """[Replace](curation.md#redaction) e-mail and IP addresses, phone numbers and secret keys."""
    decontaminate: list[Place] = []
    """Files or folders of [evaluation text](curation.md#decontamination). Documents that overlap with it are
    dropped."""
    decontaminate_words: Annotated[Count, Field(ge=3, le=100)] = 13
    """How many words in a row make an overlap."""
    exclude: list[Annotated[str, BeforeValidator(_as_key)]] = []
    """The `doc_id`s or keys of documents to leave out. A key takes the exact copies of its text with it."""
    max_dropped_share: Share | Literal["auto"] = "auto"
    """The stage [stops](curation.md#when-too-much-is-dropped) if a source would lose more of its documents."""
    validation_fraction: Annotated[Share, Field(lt=1)] = 0.02
    """The share of documents that is [held out](curation.md#the-held-out-split)."""

    def for_conversations(self) -> "Curate":
        """Leave out the steps that judge or cut web pages: a conversation is short, and repeats its system prompt."""
        filters = "none" if self.filters == "none" else "default"
        return self.model_copy(update={"filters": filters, "boilerplate": None, "quality": None})

    def places(self) -> dict[str, str]:
        """List the files and folders that this names, by key."""
        found = {f"decontaminate[{number}]": file for number, file in enumerate(self.decontaminate)}
        return found | _places(self.quality, self.blocklist)


class SourceCuration(Section):
    """One source's settings. A key that is left out is as under `curate`; one that is set replaces that whole."""

    filters: Filters = "default"
    """As `curate.filters`."""
    gopher: Gopher = Gopher()
    """As `curate.gopher`."""
    fineweb: Fineweb = Fineweb()
    """As `curate.fineweb`."""
    blocklist: Annotated[UrlBlocklist | None, Switch] = None
    """As `curate.blocklist`, or `false`."""
    languages: Languages = []
    """As `curate.languages`."""
    custom_filters: CustomFilters = []
    """As `curate.custom_filters`."""
    quality: Annotated[Quality | None, Switch] = None
    """As `curate.quality`, or `false`. Without examples or a model, it has those of `curate.quality`."""
    boilerplate: Annotated[Boilerplate | None, Switch] = None
    """As `curate.boilerplate`, or `false`."""

    @model_serializer(mode="wrap")
    def _only_what_is_set(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key in self.model_fields_set}

    def overrides(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in type(self).model_fields if key in self.model_fields_set}

    def hashed(self, *, exclude: set[str] | None = None) -> dict[str, Any]:
        """Give every key that is set, since a default here differs from leaving the key out."""
        values = {key: value for key, value in self.overrides().items() if key not in (exclude or ())}
        return {key: value.hashed() if isinstance(value, Section) else value for key, value in values.items()}

    def places(self) -> dict[str, str]:
        return _places(self.quality, self.blocklist)

    def applied_to(self, shared: Curate, *, conversations: bool = False) -> Curate:
        changes = self.overrides()
        if self.quality and shared.quality and not self.quality.has_teacher:
            teacher = {key: getattr(shared.quality, key) for key in ("good", "bad", "model", "label")}
            changes["quality"] = self.quality.model_copy(update=teacher)
        return (shared.for_conversations() if conversations else shared).model_copy(update=changes)


def _places(quality: Quality | None, blocklist: UrlBlocklist | None) -> dict[str, str]:
    found = {f"quality.{key}": place for key, place in quality.places().items()} if quality else {}
    return found | {f"blocklist.files[{n}]": file for n, file in enumerate(blocklist.files if blocklist else ())}


class Tokenizer(Section):
    vocab_size: Annotated[Count, Field(ge=257, le=2_000_000)] = 4096
    """The size of the byte-level BPE to fit, counting the 256 bytes and the end token. A small corpus may yield fewer
    tokens."""
    from_: HubIdOrPath | None = Field(None, alias="from")
    """A Hugging Face id, or a folder or a `tokenizer.json` (local or `s3://`), to use in place of fitting. By default
    `model.from`."""
    chat_template: Annotated[str, AfterValidator(_plain_or_place)] | None = None
    """A [chat template](chat.md#templates) in place of a pretrained tokenizer's own: `plain`, or a Jinja file."""
    sample_megabytes: Positive = 32.0
    """How much of the train split it is fitted on, drawn from each source in proportion."""
    edition: Count = 1
    """Raise it to fit a new tokenizer to the present data. `run --force fit_tokenizer` does the same once."""
    max_lost_share: Share = 0.1
    """Tokenizing stops if the tokenizer [loses](curation.md#text-that-a-tokenizer-loses) more of a source's text."""
