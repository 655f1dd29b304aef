"""What the tables and the registry should hold. It knows what was put into the lake and the topic, and no product code.

A command that was cut short may or may not have done its work, so each input, a file or a partition, has a list of the
versions that it has had. `raw` must hold exactly one of them: never an older one than it was last seen to hold, and the
newest once a command that reads it has succeeded.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple


class Row(NamedTuple):
    position: int  # a line, or an offset
    text: str | None  # None is a tombstone, and "" is to be rejected
    key: str | None = None  # a later message with this key replaces it


@dataclass
class Input:
    source: str
    versions: list[list[Row]] = field(default_factory=lambda: [[]])
    oldest: int = 0  # the oldest version that the tables may hold
    changes: int = 0
    present: bool = True


class Model:
    def __init__(self, drops_deleted_files):
        self._drops = drops_deleted_files
        self.inputs = {}
        self.erased, self.being_erased = set(), set()
        self.champions, self.ever_champion = [], set()

    def write_file(self, name, texts):
        file = self.inputs.setdefault(name, Input("docs"))
        file.versions.append([Row(line, text) for line, text in enumerate(texts, 1)])
        file.changes, file.present = file.changes + 1, True

    def delete_file(self, name):
        file = self.inputs[name]
        file.versions += [[]] * self._drops
        file.changes, file.present = file.changes + 1, False

    def produce(self, name, text, key):
        versions = self.inputs.setdefault(name, Input("feed")).versions
        versions.append([*versions[-1], Row(len(versions[-1]), text, key)])

    def promise(self, sources):
        """Note the inputs as a command begins. Call the result if it succeeds."""
        began = [(each, len(each.versions) - 1, each.changes) for each in self.inputs.values()]

        def keep():
            for each, version, changes in began:
                if each.source in sources and each.changes == changes and (each.present or self._drops):
                    each.oldest = max(each.oldest, version)

        return keep

    def check_rows(self, raw, rejects, *, may_have_read, settled):
        """`may_have_read` names the sources that a command can have ingested, and `settled` those with all rejects."""
        accepted, refused = defaultdict(list), defaultdict(list)
        for row in raw:
            accepted[row["input"]].append((row["position"], None if row["tombstone"] else row["text"]))
        for row in rejects:
            refused[row["input"]].append((row["position"], row["reason"] == "erased"))
        assert accepted.keys() | refused.keys() <= self.inputs.keys()
        for name, each in self.inputs.items():
            held, rejected = sorted(accepted[name], key=lambda row: row[0]), sorted(refused[name])
            assert len({position for position, _ in rejected}) == len(rejected), f"{name} has a reject twice"
            numbers = range(each.oldest, len(each.versions))
            matches = [
                number
                for number in numbers
                if self._fits(each.versions[number], held, rejected if each.source in settled else None)
            ]
            assert matches, f"{name} has {held} and rejects {rejected}, not one of {each.versions[each.oldest :]}"
            assert each.source in may_have_read or matches[0] == each.oldest, f"{name} changed by itself"
            each.oldest = matches[0]

    def _fits(self, version, held, rejected):
        gone = {row.position for row in version if row.text in self.being_erased} - {position for position, _ in held}
        out = [row for row in version if row.text == "" or row.text in self.erased or row.position in gone]
        if held != [(row.position, row.text) for row in version if row not in out]:
            return False
        return rejected is None or rejected == [(row.position, row.text != "") for row in out]

    def documents(self):
        """List the distinct texts that curation should keep."""
        latest = {}
        for name, each in self.inputs.items():
            for row in each.versions[each.oldest]:
                if row.text != "":
                    latest[row.key or (name, row.position)] = row.text
        return sorted(set(latest.values()) - self.erased - {None})

    def check_curated(self, curated, dropped, raw, *, is_current):
        texts = sorted(row["text"] for row in curated)
        assert len(set(texts)) == len(texts) and not self.erased.intersection(texts)
        if is_current:
            assert texts == self.documents(), f"curated has {texts}, not {self.documents()}"
            assert Counter(row["origin"] for row in curated + dropped) == Counter(row["origin"] for row in raw)

    def check_champion(self, champion, *, may_be_new, may_roll_back):
        if champion == (self.champions[-1] if self.champions else None):
            return
        if may_roll_back and self.champions[-2:-1] == [champion]:
            self.champions.pop()
        else:
            assert may_be_new and champion not in {None, *self.ever_champion}, f"{champion} after {self.champions}"
            self.champions.append(champion)
            self.ever_champion.add(champion)
