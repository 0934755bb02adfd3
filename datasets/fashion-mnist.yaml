description: Fashion-MNIST (Xiao, Rasul and Vollgraf), 70,000 grayscale images of clothing
format: idx
classes: [T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
fit: stretch
addresses:
  - https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/
  - http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/
# repacked_sha256 matches Debian's dataset-fashion-mnist package, whose gzip headers differ.
files:
  train_images:
    name: train-images-idx3-ubyte.gz
    sha256: 3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84
    repacked_sha256: b0564c3eedabfbf835052cff8503ea422014ce006caf5b757f851416ee8300c7
  train_labels:
    name: train-labels-idx1-ubyte.gz
    sha256: a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845
    repacked_sha256: 0ae29f65d86684f32d1b9c85147786c547b9c6aebcaf235f0400a0cce308b056
  test_images:
    name: t10k-images-idx3-ubyte.gz
    sha256: 346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073
    repacked_sha256: cc1d090a38ace84dfa1aa66e3ada7c336ef481a96936906477e6dd344da56eaa
  test_labels:
    name: t10k-labels-idx1-ubyte.gz
    sha256: 67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5
    repacked_sha256: 8d3605d196f4be44669e46906da9733c8131fef761fdbfec72c424d5222f1a05
