# The 33B GPT of the Megatron-DeepSpeed long-sequence runs, on 32 GPUs. It has been planned, and never run:
#   lakemill plan -c examples/gpt-33b-32-gpus.yaml --gpus 32 --gpu-memory 40
name: gpt-33b
home: s3://example-bucket/lakemill
sources:
  - {name: books, path: s3://example-bucket/books/}
tokenizer: {vocab_size: 50257}
model: {family: gpt2, layers: 80, hidden: 6144, heads: 64}
train:
  seq_len: 300000     # or 192000; any multiple of 32. The position table has this many rows, split among the ranks.
  global_batch: 1
  micro_batch: 1
  steps: 10000
  lr: 1.0e-4
  precision: bf16
  recompute: true
  device: cuda
  launcher: kubernetes
parallel: {tensor: 32, sequence: true, zero: 1}
cluster: {image: registry.example.com/lakemill:0.1.0, nodes: 4, cpus: 64, memory_gib: 512}
