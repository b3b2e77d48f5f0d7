"""Turns a trained timm or torchvision model into a supernet, whose routes are narrower and shallower copies of it."""

from zoo.supernets.elastic.supernet import Elastic, make_elastic

__all__ = ["Elastic", "make_elastic"]
