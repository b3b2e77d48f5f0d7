# The training from scratch of Cai, Zhu and Han, "ProxylessNAS" (ICLR 2019), without their colour jitter.
# Give the images with --data, and a search's result with --model RUN/model.
# It has not been run to its end with this library.
version: 1
model: proxyless_mobile
scratch: true
dropout: 0.1
image_size: 224
epochs: 300
batch_size: 256
optimizer: nesterov
lr: 0.05
lr_warmup_epochs: 0
weight_decay: 4e-5
label_smoothing: 0.1
save_every: 2000
