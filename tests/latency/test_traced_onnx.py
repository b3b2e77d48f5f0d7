"""PyTorch's own ONNX exporter, which writes every model that is not an MBConv network."""

import onnxruntime
import torch

import zoo
from tests.models.helpers import predict, stir
from zoo.deploy import write_onnx


def test_a_resnet_with_gates_gives_its_logits_at_any_batch_size_and_names_no_path(tmp_path):
    model = stir(zoo.create_model("timm/resnet10t", num_classes=3, drop_rate=0.5, channels=(4,) * 4, stem_width=4))
    path = write_onnx(model, (3, 32, 32), tmp_path / "model.onnx")
    assert model.training
    assert b".py" not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    for batch in (1, 5):
        x = torch.randn(batch, 3, 32, 32)
        (output,) = session.run(["output"], {"input": x.numpy()})
        torch.testing.assert_close(torch.from_numpy(output), predict(model, x), rtol=1e-4, atol=1e-5)
