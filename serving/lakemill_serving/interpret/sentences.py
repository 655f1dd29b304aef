"""Indirect-object sentences: "When Mary and John went to the store, John gave a drink to" is followed by " Mary"."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

# No template starts with a name: heads treat the first position specially.
TEMPLATES = (
    "When {} and {} went to the {place}, {} gave a {thing} to",
    "After {} and {} bought a {thing} at the {place}, {} decided to give it to",
    "Then, {} and {} went to the {place}. {} gave a {thing} to",
    "While {} and {} were working at the {place}, {} gave a {thing} to",
    "Then, {} and {} had a long day at the {place}. {} gave a {thing} to",
    "When {} and {} arrived at the {place}, {} handed a {thing} to",
    "Later, {} and {} met at the {place}, and {} passed a {thing} to",
    "Yesterday, {} and {} found a {thing} at the {place}. {} gave it to",
)
NAMES = (
    "Mary", "John", "Alice", "Robert", "Sarah", "David", "Laura", "James", "Emily", "Michael", "Anna", "Daniel",
    "Rachel", "Thomas", "Jessica", "Paul", "Amy", "Kevin", "Lisa", "Brian", "Karen", "Eric", "Susan", "Jason",
    "Emma", "Ryan", "Julia", "Adam", "Kate", "Peter", "Helen", "George", "Nicole", "Steven", "Rebecca", "Andrew",
    "Michelle", "Richard", "Jennifer", "Joseph", "Amanda", "Charles", "Lauren", "William", "Jane", "Mark", "Tom",
)  # fmt: skip
PLACES = ("store", "garden", "school", "office", "station", "park", "market", "house")
THINGS = ("drink", "book", "ring", "letter", "ball", "key", "ticket", "bag")


@dataclass(frozen=True)
class Sentence:
    template: int
    names: tuple[str, str, str]  # in the order of the text
    place: str
    thing: str

    @property
    def text(self) -> str:
        return TEMPLATES[self.template].format(*self.names, place=self.place, thing=self.thing)

    @property
    def subject(self) -> str:
        return self.names[2]

    @property
    def object_first(self) -> bool:
        return self.names[0] != self.subject

    @property
    def indirect_object(self) -> str:
        return self.names[0 if self.object_first else 1]

    def with_other_names(self, names: Sequence[str], rng: random.Random) -> "Sentence":
        """The same sentence about three other people, so that no name repeats and nothing points to an answer."""
        first, second, third = rng.sample([name for name in names if name not in self.names], 3)
        return replace(self, names=(first, second, third))


def generate(count: int, names: Sequence[str], rng: random.Random) -> list[Sentence]:
    """Sentences spread evenly over the templates and over both orders of the two names."""
    sentences = []
    for index in range(count):
        indirect, subject = rng.sample(names, 2)
        order = (subject, indirect, subject) if index % 2 else (indirect, subject, subject)
        sentences.append(Sentence(index // 2 % len(TEMPLATES), order, rng.choice(PLACES), rng.choice(THINGS)))
    return sentences
