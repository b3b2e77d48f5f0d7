# Huang, Sun, Liu, Sedra and Weinberger, "Deep Networks with Stochastic Depth" (ECCV 2016).
# It has not been run to its end with this library.
version: 1
model: sd_resnet110
drop_rate: 0.5
data: cifar10
epochs: 500
batch_size: 128
optimizer: nesterov
lr: 0.1
schedule: multistep
milestones: [0.5, 0.75]  # Epochs 250 and 375.
lr_warmup_epochs: 0
weight_decay: 1e-4
decay_all: true
label_smoothing: 0
