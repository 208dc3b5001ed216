"""Exports a model to ONNX, and compares ONNX Runtime's results with the model's own."""

import importlib.util
import re

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

needs_onnx = pytest.mark.skipif(
    torch.__version__ < "2.13"
    or not all(map(importlib.util.find_spec, ["onnx", "onnxscript", "onnxruntime"])),
    reason="needs torch 2.13 and the ONNX packages",
)

_TOLERANCES = {torch.float16: 2e-3, torch.float32: 1e-4, torch.float64: 1e-12}


class Calls(nn.Module):
    """A model that is `function(layers, *inputs)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(self.layers, *inputs)


def assert_same(arrays, expected):
    for number, (array, tensor) in enumerate(zip(arrays, tree_leaves(expected), strict=True)):
        tolerance = _TOLERANCES.get(tensor.dtype, 0)
        torch.testing.assert_close(
            torch.from_numpy(array),
            tensor.detach(),
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text, number=number: f"Output {number}: {text}",
        )


def export(model, *examples, **options):
    """The examples have one free number of rows."""
    if examples:
        shapes, rows = torch.export.ShapesCollection(), torch.export.Dim("rows")
        for example in examples:
            shapes[example] = {0: rows}
        options["dynamic_shapes"] = shapes.dynamic_shapes(model, examples)
    return torch.onnx.export(model, examples, verbose=False, **options)


class Exported:
    def __init__(self, model, *examples, **options):
        import onnxruntime

        self.model = model.eval() if examples else model
        self.program = export(model, *examples, **options)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 4
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(
            self.program.model_proto.SerializeToString(), settings
        )

    def run(self, *inputs):
        named = zip(self.session.get_inputs(), inputs, strict=True)
        return self.session.run(None, {each.name: tensor.numpy() for each, tensor in named})

    @torch.no_grad()
    def check(self, *inputs):
        assert_same(self.run(*inputs), self.model(*inputs))

    def check_refusal(self, words, *inputs):
        with pytest.raises(ValueError):  # noqa: PT011  Other tests have its words.
            self.model(*inputs)
        with pytest.raises(Exception, match=f"Name:'gridkit: [^']*{re.escape(words)}"):
            self.run(*inputs)
