# scripts/train.py configs/digits.yaml
model:
  factory: jaxrt.models.small:Classifier
  arguments: {features: 64, classes: 10, hidden: 128}
inputs:
  pixels: f32[B,64]
train:
  folder: ../runs/digits
  dataset: digits
  steps: 1000
  batch: 64
  learning_rate: 3e-3
  weight_decay: 1e-2
  save_every: 100
