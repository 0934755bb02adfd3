description: The default for digits and other small grayscale images; augmented for unfamiliar handwriting
input: {size: 28, channels: 1}
network:
  - {layer: conv, filters: 24, kernel: 5, stride: 2, padding: 2, bias: false}
  - batch_norm
  - relu
  - {layer: conv, filters: 48, kernel: 3, bias: false}
  - batch_norm
  - relu
  - {layer: conv, filters: 64, kernel: 3, stride: 2, padding: 1, bias: false}
  - batch_norm
  - relu
  - {layer: conv, filters: 96, kernel: 3, bias: false}
  - batch_norm
  - relu
  - {layer: conv, filters: 128, kernel: 3, bias: false}
  - batch_norm
  - relu
training:
  epochs: 4
  min_steps: 400
  batch_size: 256
  optimiser: muon
  momentum: 0.6
  schedule: linear
  lr: 0.08
  weight_decay: 0.03
  label_smoothing: 0.1
  most_validations: 20
  settle: 0.06
  augment:
    {shift: 1, rotate: 10, scale: 0.1, slant: 0.15, aspect: 0.15, wobble: 0.8, stroke_width: 0.3, european: 0.3}
