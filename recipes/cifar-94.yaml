description: The CIFAR-10 speedrun network, with six test-time views
input: {size: 32, channels: 3}
init: identity
views: 6
network:
  - whiten
  - silu
  - {layer: conv, filters: 64, padding: 1, bias: false}
  - max_pool
  - &norm {layer: batch_norm, scale: false}
  - silu
  - {layer: conv, filters: 64, padding: 1, bias: false}
  - *norm
  - silu
  - {layer: conv, filters: 192, padding: 1, bias: false}
  - max_pool
  - *norm
  - silu
  - {layer: conv, filters: 192, padding: 1, bias: false}
  - *norm
  - silu
  - {layer: conv, filters: 384, padding: 1, bias: false}
  - max_pool
  - *norm
  - silu
  - {layer: conv, filters: 384, padding: 1, bias: false}
  - *norm
  - silu
  - global_max_pool
training:
  epochs: 13
  min_steps: 200
  batch_size: 500
  optimiser: muon
  momentum: 0.6
  schedule: linear
  lr: 0.11
  adam_lr_ratio: 0.17
  dense_lr_ratio: 0.008
  renormalise: true
  label_smoothing: 0.2
  most_validations: 2
  sizes: [24, 28, 32]
  augment: {shift: 2, flip: true, light: 0.13}
