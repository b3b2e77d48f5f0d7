"""Stochastic depth that really skips, for timm's and torchvision's models and for your own blocks."""

from zoo.depth.convert import add_stochastic_depth
from zoo.depth.families import register_families
from zoo.depth.rules import register_block

__all__ = ["add_stochastic_depth", "register_block"]

register_families()
