description: Two 5 x 5 convolutions and 100 dense units
input: {size: 28, channels: 1}
pixels: unit
init: {std: 0.1, truncated: true, bias: 0.1}
network:
  - {layer: conv, filters: 32, kernel: 5, padding: same}
  - relu
  - {layer: max_pool, padding: same}
  - {layer: conv, filters: 64, kernel: 5, padding: same}
  - relu
  - {layer: max_pool, padding: same}
  - {layer: dense, units: 100}
  - relu
  - {layer: dropout, rate: 0.3}
training:
  epochs: 21
  batch_size: 100
  optimiser: adam
  lr: 0.0001
