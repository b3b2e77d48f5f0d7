"""The models that a search starts from, behind one interface. Each kind is a file, or a package, of its own."""

from zoo.supernets.base import Output, Supernet

__all__ = ["Output", "Supernet"]
