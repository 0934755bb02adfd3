description: CIFAR-10 (Krizhevsky, Nair and Hinton), 60,000 small color photos
format: cifar
classes: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
fit: stretch
addresses:
  - https://www.cs.toronto.edu/~kriz/
files:
  archive:
    name: cifar-10-binary.tar.gz
    sha256: c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd
