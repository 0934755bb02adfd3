description: Small color images; trains from scratch in a few minutes on a CPU
input: {size: 32, channels: 3}
init: identity
network:
  - whiten
  - relu
  - {layer: conv, filters: 32, padding: 1, bias: false}
  - max_pool
  - &norm {layer: batch_norm, scale: false, momentum: 0.4}
  - relu
  - {layer: conv, filters: 32, padding: 1, bias: false}
  - *norm
  - relu
  - {layer: conv, filters: 128, padding: 1, bias: false}
  - max_pool
  - *norm
  - relu
  - {layer: conv, filters: 128, padding: 1, bias: false}
  - *norm
  - relu
  - {layer: conv, filters: 256, padding: 1, bias: false}
  - max_pool
  - *norm
  - relu
  - {layer: conv, filters: 256, padding: 1, bias: false}
  - *norm
  - relu
  - global_max_pool
training:
  epochs: 6
  min_steps: 200
  batch_size: 500
  optimiser: muon
  momentum: 0.6
  schedule: linear
  lr: 0.14
  adam_lr_ratio: 0.2
  dense_lr_ratio: 0.02
  renormalise: true
  label_smoothing: 0.2
  most_validations: 2
  sizes: [24, 28, 32]
  augment: {shift: 2, flip: true}
