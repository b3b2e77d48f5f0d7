# A slimmable MobileNetV2 (Yu et al., 2019) with a usual ImageNet schedule. Give the images with --data.
# For ResNet-50, add: --model slim_resnet50 --epochs 100 --lr 0.1 --weight-decay 1e-4
# It has not been run to its end with this library.
version: 1
model: slim_mobilenetv2
image_size: 224
epochs: 250
batch_size: 256
optimizer: nesterov
lr: 0.05
lr_warmup_epochs: 0
weight_decay: 4e-5
label_smoothing: 0.1
save_every: 2000
