description: Two 3 x 3 convolutions and 64 dense units
input: {size: 28, channels: 1}
network:
  - {layer: conv, filters: 32, kernel: 3, padding: same}
  - relu
  - max_pool
  - {layer: conv, filters: 64, kernel: 3, padding: same}
  - relu
  - max_pool
  - {layer: dense, units: 64}
  - relu
  - {layer: dropout, rate: 0.3}
training:
  epochs: 4
  min_steps: 400
  batch_size: 128
  optimiser: adam
  lr: 0.003
  schedule: linear
  warmup: 0.05
  label_smoothing: 0.1
