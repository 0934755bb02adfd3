seed: 0 # the training seed; it does not affect the splits

data:
  source: datasets/mnist-5k.yaml # a dataset descriptor (datasets/*.yaml), or an image directory in data/
  split_seed: 0 # the seed that assigns images to splits
  val_fraction: 0.1 # the fraction of non-test images used for validation; 0 means no validation split
  fit: auto # the resize mode: auto, ink (crop and center a handwritten character) or stretch (resize the full image)
  # The next five keys apply only when the source is a directory.
  labels: auto # auto, folders, a CSV file in the directory, or a file name regex like '(\d)\.bmp'
  min_labeled_fraction: 0.5 # below this, a table only corrects the directory labels, or is an error
  group: null # a path regex like 'writer\d+'; images with the same match stay in one split
  test_fraction: 0.15 # the fraction of images used for testing
  train_per_class: null # a fixed number of training images per class; the others are held out

train:
  recipe: auto # auto, or a name listed by `pipeline recipes`
  epochs: null # null uses the recipe's value
  lr: null # the learning rate; null uses the recipe's value
  batch_size: null # null uses the recipe's value
  head: null # "classes" (one output per class) or "number" (one regression output); null uses the recipe's value
  device: auto # auto, cpu, cuda or mps
  devices: 1 # GPUs or CPU processes per machine; each batch is divided among them
  machines: 1 # the number of machines in distributed training
  precision: auto # auto, 32-true, bf16-mixed or 16-mixed
  compile: null # whether to use torch.compile; null enables it for long runs on a GPU
  backbone: null # a timm model name that replaces the backbone of a photos recipe
  start_from: null # the path of initial weights in networks/: an exported fp32 model, or a backbone's weights file
