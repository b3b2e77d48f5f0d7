"""A network as one file that deploys: ONNX with its labels and preprocessing, or a program of torch.export."""

from zoo.deploy.writers import write_exported, write_onnx

__all__ = ["write_exported", "write_onnx"]
