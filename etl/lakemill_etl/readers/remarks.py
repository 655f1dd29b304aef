"""What a reader has to say of a file beside its rows: what it guessed, and what it left unread."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

log = logging.getLogger(__name__)


@dataclass
class Remarks:
    guesses: dict[str, str] = field(default_factory=dict)  # by the setting that settles each: how the file was read
    skipped: list[str] = field(default_factory=list)  # parts of the file, such as an archive's files or a sheet

    def add(self, other: "Remarks", inside: str = "") -> None:
        self.guesses |= other.guesses
        self.skipped += [inside + part for part in other.skipped]


def warn_of_guesses(files: Mapping[str, Remarks], owner: str | None = None) -> list[str]:
    """Log and return a sentence for each kind of guess. `owner` has the settings; without one, they are flags."""
    names: dict[tuple[str, str], list[str]] = {}
    for name, remarks in files.items():
        for guess in remarks.guesses.items():
            names.setdefault(guess, []).append(name)
    sentences = []
    for (setting, how), (first, *others) in names.items():
        which = f"{first} and {len(others):,} more" if others else first
        remedy = f"the {setting} of {owner}" if owner else f"--{setting}"
        sentences.append(f"Read {which} {how}, which is a guess. If the text is wrong, set {remedy}.")
        log.warning("%s", sentences[-1])
    return sentences
