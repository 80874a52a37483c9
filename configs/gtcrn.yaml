# Speech enhancement. Put its authors' checkpoint beside this file, then:
# jaxrt stream configs/gtcrn.yaml noisy.wav clean.wav
model:
  factory: jaxrt.models:GTCRN.from_checkpoint
  files: {path: model_trained_on_dns3.tar}
  method: enhance
inputs:
  samples: f32[1,N]
plan:
  sizes: {N: 16384}
stream:
  symbol: N
  pulse: 256
  sample_rate: 16000
