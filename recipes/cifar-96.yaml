description: A larger residual network for CIFAR-10; needs a GPU
input: {size: 32, channels: 3}
init: identity
views: 6
network:
  - whiten
  - silu
  - {layer: conv, filters: 128, padding: 1, bias: false}
  - max_pool
  - &norm {layer: batch_norm, scale: false}
  - silu
  - layer: residual
    layers:
      - {layer: conv, filters: 128, padding: 1, bias: false}
      - *norm
      - silu
      - {layer: conv, filters: 128, padding: 1, bias: false}
      - *norm
      - silu
  - {layer: conv, filters: 384, padding: 1, bias: false}
  - max_pool
  - *norm
  - silu
  - layer: residual
    layers:
      - {layer: conv, filters: 384, padding: 1, bias: false}
      - *norm
      - silu
      - {layer: conv, filters: 384, padding: 1, bias: false}
      - *norm
      - silu
  - {layer: conv, filters: 512, padding: 1, bias: false}
  - max_pool
  - *norm
  - silu
  - layer: residual
    layers:
      - {layer: conv, filters: 512, padding: 1, bias: false}
      - *norm
      - silu
      - {layer: conv, filters: 512, padding: 1, bias: false}
      - *norm
      - silu
  - global_max_pool
training:
  epochs: 50
  min_steps: 200
  batch_size: 1000
  optimiser: muon
  momentum: 0.6
  schedule: linear
  lr: 0.1
  adam_lr_ratio: 0.15
  dense_lr_ratio: 0.008
  renormalise: true
  label_smoothing: 0.2
  most_validations: 10
  sizes: [24, 28, 32, 32]
  augment: {shift: 4, flip: true, cutout: 12, light: 0.13}
