# A small causal language model. Point `text` at any file, then:
# scripts/train.py configs/bytes.yaml
model:
  factory: jaxrt.models.small:byte_model
  arguments: {width: 64, depth: 2, heads: 4}
inputs:
  ids: i32[1,T]
tokenizer: bytes
stream:
  symbol: T
  pulse: 1
  capacity: 64
train:
  folder: ../runs/bytes
  text: ../README.md
  context: 64
  steps: 300
  batch: 16
  learning_rate: 3e-3
  weight_decay: 0.1
  save_every: 100
