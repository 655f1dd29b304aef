"""The model families that can be trained. Each has a file here, and its entry in `FAMILIES`."""

from lakemill_training.models.families import gpt2, llama

# By `model.family`, which is also Hugging Face's `model_type`.
FAMILIES = {
    "llama": llama.FAMILY,
    "gpt2": gpt2.FAMILY,
}
