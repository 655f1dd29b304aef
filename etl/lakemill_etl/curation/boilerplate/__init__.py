"""Finding the passages that many documents repeat. Only hashes and offsets are stored or sent, never their text."""
