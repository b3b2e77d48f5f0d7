# Trains the supernet of Cai et al., "Once-for-All" (ICLR 2020), by progressive shrinking. Give the images with --data.
# SGD is set as in their kernel stage. They restart it for each stage and vary the image size; this does neither.
# It has not been run to its end with this library. Take networks for other budgets from the run with `zoo export`.
version: 1
model: ofa_mbv3_w10
image_size: 224
routes: shrinking
epochs: 500
batch_size: 2048
optimizer: nesterov
lr: 0.96
lr_warmup_epochs: 5
weight_decay: 3e-5
label_smoothing: 0.1
dropout: 0.1
distill: 0.5
target_macs: 300
estimator: evolution
population: 100
generations: 20
finetune_epochs: 25
finetune_lr: 0.08
save_every: 2000
