"""Writing a served model as ONNX, torch.export or safetensors, and opening the file again as a server would."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass
from io import BytesIO, StringIO
from pathlib import Path

import torch
from torch import Tensor, nn

from mindgap.methods.readouts import NearestClassMean, Readout
from mindgap.models.adopted import Adopted
from mindgap.models.classifier import MASKED, Classifier, CosineHead
from mindgap.run.trained import TrainedModel, linear_form
from mindgap.store.tensors import METADATA_KEY
from mindgap.support.errors import UserError

ONNX_OPSET = 18  # the first that can resize with antialiasing
_OTHER_FORMATS = "Export it as .onnx or .pt2."


@dataclass(frozen=True)
class Written:
    scores: Callable[[Tensor], Tensor]  # computed by what was read back from the file
    same_scores: bool = True  # or else it need only rank the classes alike
    remark: str = ""


class _Served(nn.Module):
    """The read-out is fitted once, so a file holds class means and none of the memory."""

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        self.network = model.network
        self.scorer = model.readout.fit(model.network, model.features, model.labels)
        self.eval()

    def forward(self, inputs: Tensor) -> Tensor:
        return self.scorer(self.network.backbone(inputs))


def _program(model: TrainedModel) -> torch.export.ExportedProgram:
    # The tracer would take a length of 1 for fixed.
    example, any_length = torch.zeros(2, *model.shape), {0: torch.export.Dim("batch")}
    program = torch.export.export(_Served(model), (example,), dynamic_shapes=(any_length,), strict=False)
    for graph in (part.graph for part in program.graph_module.modules() if isinstance(part, torch.fx.GraphModule)):
        for node in graph.nodes:
            node.meta.pop("stack_trace", None)  # it has this machine's paths
    return program


def write_pt2(model: TrainedModel, path: Path, metadata: str) -> Written:
    with _quietly():
        buffer = BytesIO()  # on a full disk, torch's own writer aborts the process
        torch.export.save(_program(model), buffer, extra_files={f"{METADATA_KEY}.json": metadata})
        path.write_bytes(buffer.getbuffer())
        return Written(torch.export.load(path).module())


def write_onnx(model: TrainedModel, path: Path, metadata: str) -> Written:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or onnxruntime would report its use over the network
    import onnxruntime

    with _quietly():
        program = torch.onnx.export(
            _program(model),
            dynamic_shapes=({0: "batch"},),
            input_names=["inputs"],
            output_names=["scores"],
            opset_version=ONNX_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props[METADATA_KEY] = metadata
    program.save(path, external_data=False)
    if len(list(path.parent.iterdir())) > 1:
        raise UserError("This model is too large for one ONNX file. Export it as .pt2 or .safetensors.")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])
    return Written(lambda inputs: torch.from_numpy(session.run(None, {"inputs": inputs.numpy()})[0]))


def write_safetensors(model: TrainedModel, path: Path, metadata: str) -> Written:
    """The file has no code, so the read-out has to become the weights of the model's own head."""
    from safetensors.torch import load, save

    network, readout, backbone = model.network, model.readout, model.network.backbone
    if type(readout) not in (Readout, NearestClassMean):
        raise UserError(
            f"The read-out {type(readout).__name__} cannot be written as a head's weights. {_OTHER_FORMATS}"
        )
    by_means = isinstance(readout, NearestClassMean) and len(model.labels) > 0
    scales_features = getattr(readout, "normalize", False) if by_means else isinstance(network.head, CosineHead)
    weight, bias, allowed = linear_form(network, readout, model.features, model.labels)
    weight, bias = torch.where(allowed[:, None], weight, 0), torch.where(allowed, bias, MASKED)
    module = _with_head(network, weight, bias)
    state = {key: value.clone(memory_format=torch.contiguous_format) for key, value in module.state_dict().items()}
    path.write_bytes(save(state, {"format": "pt", METADATA_KEY: metadata}))
    read_back = module.state_dict()  # for the layers' version numbers, which the format has no room for
    read_back.clear()
    read_back.update(load(path.read_bytes()))
    module.eval().load_state_dict(read_back, strict=True)

    def scores(inputs: Tensor) -> Tensor:
        outputs = module(backbone.prepare(inputs) if isinstance(backbone, Adopted) else inputs)
        return getattr(outputs, "logits", outputs)

    remark = "The run scales features to length 1 and the original model does not, so only the scores' order is alike."
    may_end_in_softmax = isinstance(backbone, Adopted) and backbone.origin is None
    return Written(scores, not scales_features and not may_end_in_softmax, remark * scales_features)


def _with_head(network: Classifier, weight: Tensor, bias: Tensor) -> nn.Module:
    backbone = network.backbone
    if not isinstance(backbone, Adopted):
        plain = Classifier(backbone, network.classes)
        plain.head.load_state_dict({"weight": weight, "bias": bias})
        return plain
    name = type(backbone.module).__name__
    if not backbone.taken and not (torch.equal(weight, torch.eye(backbone.width)) and bias.allclose(0 * bias)):
        raise UserError(f"{name} has no linear head whose keys could hold this run's read-out. {_OTHER_FORMATS}")
    if bias.any() and not any("bias" in key for layer in backbone.taken.values() for key in layer.state_dict()):
        raise UserError(f"The head of {name} has no bias, and this run's read-out needs one. {_OTHER_FORMATS}")
    return backbone.with_head(weight, bias)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of their own internals, and print whole graphs when they fail."""
    with warnings.catch_warnings(), redirect_stderr(StringIO()), ExitStack() as undo:
        warnings.simplefilter("ignore")
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        yield


@dataclass(frozen=True)
class Format:
    write: Callable[[TrainedModel, Path, str], Written]
    packages: tuple[str, ...] = ()


FORMATS = {
    ".onnx": Format(write_onnx, ("onnx", "onnxscript", "onnxruntime")),
    ".pt2": Format(write_pt2),
    ".safetensors": Format(write_safetensors, ("safetensors",)),
}
