description: LeNet-5 with batch norm, for a small dataset
input: {size: 28, channels: 1}
network:
  - {layer: conv, filters: 6, kernel: 5, padding: 2}
  - batch_norm
  - relu
  - max_pool
  - {layer: conv, filters: 16, kernel: 5}
  - batch_norm
  - relu
  - max_pool
  - {layer: conv, filters: 120, kernel: 5}
  - batch_norm
  - relu
training:
  epochs: 50
  max_steps: 6000 # 14 epochs of MNIST
  batch_size: 128
  optimiser: sgd
  momentum: 0.9
  lr: 0.01
  validate_every: 5
  most_validations: 30
