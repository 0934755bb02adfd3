description: The network and schedule of MathWorks' CIFAR-10 example
input: {size: 32, channels: 3}
pixels: centred # subtracts the mean without rescaling, as the very small initial filters require
init: {std: 0.01}
network:
  - {layer: conv, filters: 32, kernel: 5, padding: 2, init: {std: 0.0001}}
  - relu
  - {layer: max_pool, kernel: 3, stride: 2}
  - {layer: conv, filters: 32, kernel: 5, padding: 2}
  - relu
  - {layer: max_pool, kernel: 3, stride: 2}
  - {layer: conv, filters: 64, kernel: 5, padding: 2}
  - relu
  - {layer: max_pool, kernel: 3, stride: 2}
  - {layer: dense, units: 64}
  - relu
training:
  epochs: 40
  batch_size: 128
  optimiser: sgd
  momentum: 0.9
  lr: 0.001
  weight_decay: 0.004
  schedule: step
  drop_every: 8
  drop_to: 0.1
