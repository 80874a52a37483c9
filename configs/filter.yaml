# A small sequence model, with seeded weights.
# jaxrt compare configs/filter.yaml --pulse
model:
  factory: jaxrt.models.small:Filter
  arguments: {features: 4}
inputs:
  frames: f32[1,T,4]
stream:
  symbol: T
  pulse: 1
