# jaxrt run configs/smollm2.yaml --text "The capital of France is" -o logits.npy
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
inputs:
  ids: i32[1,T]
stream:
  symbol: T
  pulse: 1
  capacity: 2048
