"""The Llama and GPT-2 families, as one rank sees them."""
