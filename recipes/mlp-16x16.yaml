description: 25 sigmoid units on a 16 x 16 bitmap, with one output that is rounded to the digit
input: {size: 16, channels: 1, ink: [binarise, fill]}
pixels: unit
network:
  - {layer: dense, units: 25}
  - sigmoid
head: number # train.head: classes gives ten outputs, which generalize much better
training:
  epochs: 2500
  batch_size: all
  optimiser: adaptive
  momentum: 0.9
  lr: 0.05
  loss_goal: 0.001
  most_validations: 50
