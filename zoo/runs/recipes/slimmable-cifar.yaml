# A slimmable ResNet-20 (Yu et al., 2019) with the usual CIFAR schedule. Every step trains all four widths.
# It has not been run to its end with this library.
version: 1
model: slim_resnet20
data: cifar10
epochs: 200
batch_size: 128
optimizer: nesterov
lr: 0.05  # The four widths' gradients add up.
lr_warmup_epochs: 0
weight_decay: 5e-4
label_smoothing: 0
