# The search of Cai, Zhu and Han, "ProxylessNAS" (ICLR 2019). Give the images with --data.
# It has not been run to its end with this library. Retrain its result with proxyless-imagenet-retrain.
version: 1
model: proxyless
space: imagenet
image_size: 224
latency_table: mobile  # The authors' phone.
target_ms: 80
estimator: two-path
latency_loss: linear
latency_weight: 0.1
epochs: 160
warmup_epochs: 40
finetune_epochs: 0
batch_size: 256
optimizer: nesterov
lr: 0.05
search_lr: 0.025
lr_warmup_epochs: 0
weight_decay: 4e-5
label_smoothing: 0.1
arch_lr: 1e-3
arch_every: 5
save_every: 2000
