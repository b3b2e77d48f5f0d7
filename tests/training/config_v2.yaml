version: 2
model: proxyless
pretrained: false
weights: null
scratch: false
teacher: null
distill: 0.5
drop_rate: null
dropout: null
data: null
image_size: 12
skip_corrupt: false
balance_classes: false
crop: true
flip: null
rand_augment: null
mixup: 0.0
cutmix: 0.0
seed: 0
save_every: 500
log_every: 10
timeout: 1800.0
tensorboard: false
epochs: 0.06
batch_size: 32
accumulate: 1
route_per_micro_batch: false
optimizer: adamw
lr: 0.005
momentum: 0.9
weight_decay: 0.05
decay_all: false
schedule: cosine
milestones:
- 0.5
- 0.75
lr_warmup_epochs: null
label_smoothing: 0.1
clip_grad: null
ema_decay: 0.9
keep: null
patience: null
amp: auto
checkpoint_activations: false
compile: false
sync_bn: false
space:
  version: 1
  widths:
  - 4
  depths:
  - 2
  strides:
  - 2
  kernels:
  - 3
  - 5
  expansions:
  - 2
  zero: true
  stem: 4
  stem_stride: 2
  first: 0
  head: 8
  image_size: 224
latency_table: latency.json
runtime: null
target_ms: 0.22
target_macs: null
minutes: null
estimator: full
share_weights: null
latency_loss: budget
latency_weight: 2.0
warmup_epochs: 0.015
search_lr: 0.005
arch_lr: 0.3
sharpen: 100.0
arch_every: 2
population: 16
generations: 6
finetune_epochs: 0.03
finetune_lr: 0.005

# What the run chose itself. To change a setting, edit it above.
defaults: {distill: 0.5, balance_classes: false, warmup_epochs: 0.015, search_lr: 0.005, population: 16, generations: 6,
  finetune_lr: 0.005}
