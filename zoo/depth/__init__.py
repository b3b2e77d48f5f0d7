"""Stochastic depth and LayerDrop that really skip, for timm, torchvision, transformers and your own blocks."""

from zoo.depth.convert import add_stochastic_depth
from zoo.depth.families import register_families
from zoo.depth.layerdrop import add_layerdrop
from zoo.depth.rules import register_block

__all__ = ["add_layerdrop", "add_stochastic_depth", "register_block"]

register_families()
