# jaxrt run configs/minilm.yaml --text "A sentence to embed." -o hidden.npy
model:
  pretrained: sentence-transformers/all-MiniLM-L6-v2
inputs:
  ids: i32[B,T]
  mask: i32[B,T]
plan:
  sizes: {B: 1, T: 128}
  buckets:
    T: [32, 128, 512]
