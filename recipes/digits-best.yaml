description: The most accurate digit recipe; trains in a few minutes on a CPU
input: {size: 28, channels: 1}
network:
  - {layer: conv, filters: 32, kernel: 5, stride: 2, padding: 2, bias: false}
  - batch_norm
  - relu
  - {layer: conv, filters: 64, kernel: 3, bias: false}
  - batch_norm
  - relu
  - {layer: conv, filters: 96, kernel: 3, stride: 2, padding: 1, bias: false}
  - batch_norm
  - relu
  - {layer: conv, filters: 128, kernel: 3, padding: 1, bias: false}
  - batch_norm
  - relu
  - {layer: conv, filters: 160, kernel: 3, bias: false}
  - batch_norm
  - relu
  - {layer: avg_pool, kernel: 4}
training:
  epochs: 14
  min_steps: 1000
  batch_size: 256
  optimiser: muon
  momentum: 0.6
  schedule: linear
  lr: 0.07
  weight_decay: 0.03
  label_smoothing: 0.1
  most_validations: 7
  settle: 0.06
  augment:
    {shift: 2, rotate: 12, scale: 0.12, slant: 0.15, aspect: 0.15, wobble: 1.2, stroke_width: 0.3, european: 0.04}
