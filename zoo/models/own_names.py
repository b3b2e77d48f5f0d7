"""The names of the slimmable networks and of the models trained on Fashion-MNIST, as plain data for the registry."""

from zoo.models.entry import CIFAR, Entry, fixed

_GREY = {"num_classes": 10, "input_size": (1, 28, 28)}
SLIMMABLE = {
    "slim_resnet20": Entry("zoo.supernets.slimmable:slim_resnet", (20,), CIFAR),
    "slim_resnet50": Entry("zoo.supernets.slimmable:slim_resnet", (50,)),
    "slim_mobilenetv2": Entry("zoo.supernets.slimmable:slim_mobilenetv2"),
    "slim_fashion": Entry("zoo.supernets.slimmable:slim_fashion", (), _GREY),
}
FASHION = {
    "proxyless_fashion": fixed(
        "stem16s1 k5e6c24s2 zero k5e6c48s2 zero zero k5e6c80s2 k5e6c80s1 head256", 10, (1, 28, 28)
    ),
    "proxyless_fashion_supernet": Entry("zoo.supernets.staged:fashion_supernet", (), _GREY),
}
SAVED_AS = {"scaled_resnet": Entry("zoo.models.resnet:ResNet")}  # What their saved configs may name.

# The names with a saved folder in zoo/pretrained/packaged, and their top-1 accuracy on Fashion-MNIST's test images.
PACKAGED = {"proxyless_fashion": 93.76, "proxyless_fashion_supernet": 92.22, "slim_fashion": 92.23}
