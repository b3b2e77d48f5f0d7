"""The names of the slimmable networks and of the models trained on Fashion-MNIST, as plain data for the registry."""

from zoo.models.entry import Entry, fixed

SLIMMABLE: dict[str, Entry] = {}
FASHION = {
    "proxyless_fashion": fixed(
        "stem16s1 k5e6c24s2 zero k5e6c48s2 zero zero k5e6c80s2 k5e6c80s1 head256", 10, (1, 28, 28)
    ),
}
SAVED_AS: dict[str, Entry] = {}  # What their saved configs may name.

# The names with a saved folder in zoo/pretrained/packaged, and their top-1 accuracy on Fashion-MNIST's test images.
PACKAGED: dict[str, float] = {}
