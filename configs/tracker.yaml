# A small stateful model, with seeded weights.
# jaxrt run configs/tracker.yaml frame.npy --save-state state
model:
  factory: jaxrt.models.small:Tracker
  arguments: {features: 4, hidden: 8}
inputs:
  frame: f32[1,4]
