from zoo.supernets.elastic import Elastic, make_elastic

__all__ = ["Elastic", "make_elastic"]
