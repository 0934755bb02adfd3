description: Photos, for fast CPU scoring; trains a small head on frozen MobileNetV4 features
input: {size: 192, channels: 3}
network:
  - {layer: pretrained, name: mobilenetv4_conv_small.e2400_r224_in1k, taps: [2, 3, 4]}
  - batch_norm
  - {layer: dense, units: 256}
  - relu
training:
  epochs: 10
  min_steps: 200
  batch_size: 128
  lr: 0.002
  schedule: linear
  weight_decay: 0.001
  label_smoothing: 0.1
  most_validations: 20
