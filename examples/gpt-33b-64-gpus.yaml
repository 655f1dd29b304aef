# The 33B GPT of the Megatron-DeepSpeed long-sequence runs, on 64 GPUs. It has been planned, and never run:
#   lakemill plan -c examples/gpt-33b-64-gpus.yaml --gpus 64 --gpu-memory 40
name: gpt-33b
home: s3://example-bucket/lakemill
sources:
  - {name: books, path: s3://example-bucket/books/}
tokenizer: {vocab_size: 50257}
model: {family: gpt2, layers: 80, hidden: 6144, heads: 64}
train:
  seq_len: 299968     # any multiple of 64. The position table has this many rows, split among the ranks.
  global_batch: 1
  micro_batch: 1
  steps: 10000
  lr: 1.0e-4
  precision: bf16
  recompute: true
  device: cuda
  launcher: kubernetes
parallel: {tensor: 32, context: 2, sequence: true, zero: 1}
cluster: {image: registry.example.com/lakemill:0.1.0, nodes: 8, cpus: 64, memory_gib: 512}
