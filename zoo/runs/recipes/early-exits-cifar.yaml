# A CIFAR ResNet with two early exits, whose threshold is set to lose at most half a point on the validation images.
# It has not been run to its end with this library. docs/early-exits.md has a shorter run.
version: 2
model: sd_resnet56
data: cifar10
early_exits: 2
epochs: 100
batch_size: 128
optimizer: conv-muon
lr: 0.05
