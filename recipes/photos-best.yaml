description: Photos, on a GPU; fine-tunes every layer of DINOv2
input: {size: 224, channels: 3}
network:
  - {layer: pretrained, name: vit_small_patch14_dinov2.lvd142m, taps: [5, 8, 11]}
  - batch_norm
training:
  epochs: 10
  min_steps: 150
  batch_size: 32
  lr: 0.001
  backbone_lr_ratio: 0.015
  warmup: 0.1
  schedule: linear
  label_smoothing: 0.1
  most_validations: 20
  augment: {shift: 12, rotate: 10, scale: 0.15, flip: true}
