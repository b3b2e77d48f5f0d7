"""Model files: configs, weights, their download, and the ProxylessNAS authors' formats."""
