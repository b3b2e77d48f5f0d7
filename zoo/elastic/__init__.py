"""Turns a trained timm or torchvision model into a supernet, whose paths are narrower and shallower copies of it."""

from zoo.elastic.pricing import Costs
from zoo.elastic.supernet import Elastic, make_elastic

__all__ = ["Costs", "Elastic", "make_elastic"]
