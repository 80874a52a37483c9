# A small stateful model, with seeded weights.
# jaxrt run configs/tracker.yaml --sample --save-state state
# jaxrt run configs/tracker.yaml --sample --resume state
model:
  factory: jaxrt.models.small:Tracker
  arguments: {features: 4, hidden: 8}
inputs:
  frame: f32[1,4]
