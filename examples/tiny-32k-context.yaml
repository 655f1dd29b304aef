# A tiny model at 32,768 tokens a sequence, split between two ranks. It runs on a CPU, on any folder of text that has
# more than 32,768 tokens:
#   lakemill run -c examples/tiny-32k-context.yaml --set "sources=[{name: docs, path: $PWD/lake}]"
name: tiny-32k
sources:
  - {name: docs, path: lake/}
tokenizer: {vocab_size: 512}
model: {layers: 1, hidden: 32, heads: 2}
train: {seq_len: 32768, global_batch: 1, micro_batch: 1, steps: 3, lr: 1.0e-2, validation_batches: 1}
parallel: {context: 2}
