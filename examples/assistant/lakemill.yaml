# Teaches a small instruct model the handbook of a made-up boatyard. docs/chat.md has the commands and the scores.
name: boatyard
sources:
  - {name: handbook, path: handbook/}
  - {name: questions, path: questions.jsonl, kind: chat}
curate: {validation_fraction: 0.08}
model: {from: HuggingFaceTB/SmolLM2-135M-Instruct}
train:
  steps: 32
  seq_len: 256
  global_batch: 2
  micro_batch: 2
  lr: 8.0e-5
  weight_decay: 0.01
  decay: wsd
  decay_share: 0.4
  min_lr_ratio: 0.05
  mask_documents: true
  checkpoint_every: 32
  phases:
    - {share: 0.06, weights: {handbook: 1}}
    - {share: 0.94, weights: {handbook: 1, questions: 19}}
evaluate:
  reference: [general.txt]  # text that it is never trained on, to see what it forgets
  prompts: ["The yard"]
