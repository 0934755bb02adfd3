description: The default for photos; trains a small head on frozen DINOv2 features
input: {size: 168, channels: 3}
network:
  # The tapped intermediate stages add texture and color features that the last stage lacks.
  - {layer: pretrained, name: vit_small_patch14_dinov2.lvd142m, taps: [5, 8, 11]}
  - batch_norm
  - {layer: dense, units: 512}
  - gelu
training:
  epochs: 10
  min_steps: 200
  batch_size: 128
  lr: 0.002
  schedule: linear
  weight_decay: 0.001
  label_smoothing: 0.1
  most_validations: 20
