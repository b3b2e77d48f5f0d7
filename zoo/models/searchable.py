from zoo.supernets import Supernet as Searchable

__all__ = ["Searchable"]
