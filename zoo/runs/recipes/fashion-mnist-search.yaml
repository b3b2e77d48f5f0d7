# The search that found proxyless_fashion. Its table and budget come from the machine that runs it.
version: 1
model: proxyless
data: fashion-mnist
space:
  stem: 16
  stem_stride: 1
  first: 0
  widths: [24, 48, 80]
  depths: [2, 3, 2]
  strides: [2, 2, 2]
  kernels: [3, 5]
  expansions: [3, 6]
  head: 256
  image_size: 28
estimator: full
epochs: 3
finetune_epochs: 24
optimizer: adamw
runtime: torch
