import sys

from zoo.costs import onnx_export

sys.modules[__name__] = onnx_export
