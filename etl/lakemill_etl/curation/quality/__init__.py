"""The quality filter: a linear model that examples teach, or a Hugging Face classifier in its place."""
