"""Made-up prose that is the same on every machine and every Python. Changing it changes the pinned fingerprints."""

import hashlib

_PARTS = (
    ("Mary", "John", "Alice", "Robert", "Sarah", "David", "Laura", "James"),
    ("carried", "painted", "counted", "mended", "weighed", "borrowed", "hid", "sold", "washed", "found", "drew"),
    ("the old", "a narrow", "that green", "the heavy", "one small", "some wet", "her last", "his only", "the best"),
    ("ladder", "basket", "wheel", "lantern", "rope", "kettle", "saddle", "barrel", "plank", "net", "drum", "sack"),
    ("beside", "behind", "under", "close to", "in front of", "across", "inside", "far from"),
    ("the mill", "our lake", "a bridge", "the market", "their barn", "this orchard", "every gate", "the harbour"),
    ("and left.", "with care.", "at dawn.", "to be safe.", "last winter.", "for a joke.", "in silence.", "twice."),
)


def text(number):
    """Eight sentences, which the default filters keep."""
    draws = iter(hashlib.sha512(str(number).encode()).digest())
    return " ".join(choices[next(draws) % len(choices)] for _ in range(8) for choices in _PARTS)


def texts(start, stop):
    return [text(number) for number in range(start, stop)]
