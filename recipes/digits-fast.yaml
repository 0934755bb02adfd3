description: The MNIST speedrun network; trains for less than one epoch on MNIST
input: {size: 28, channels: 1}
init: identity
network:
  - {layer: conv, filters: 16, kernel: 5, stride: 2, bias: false}
  - batch_norm
  - relu
  - {layer: conv, filters: 32, kernel: 3, stride: 2, padding: 1, bias: false}
  - batch_norm
  - relu
  - {layer: conv, filters: 48, kernel: 3, bias: false}
  - batch_norm
  - relu
  - {layer: conv, filters: 64, kernel: 3, bias: false}
  - batch_norm
  - relu
training:
  epochs: 1
  min_steps: 140
  max_steps: 140
  batch_size: 256
  optimiser: muon
  momentum: 0.6
  schedule: linear
  lr: 0.18
  renormalise: true
  label_smoothing: 0.1
