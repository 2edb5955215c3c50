"""Writing a model as ONNX, torch.export or safetensors, and opening the file again as a server would."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from io import BytesIO, StringIO
from pathlib import Path

import torch
from torch import Tensor, nn

from mindgap.methods.readouts import NearestClassMean, Readout
from mindgap.models.adopted import AdoptedBackbone
from mindgap.models.classifier import MASKED_SCORE, Classifier, CosineHead
from mindgap.run.trained import TrainedModel, linear_form
from mindgap.store.tensors import METADATA_KEY
from mindgap.support.errors import UserError

ONNX_OPSET = 18  # the first that can resize with antialiasing
ONNX_LOG_ONLY_FATAL = 4
_TRY_OTHER_FORMATS = "Export it as .onnx or .pt2."


@dataclass(frozen=True)
class ExportedModel:
    """A model that was read back from the file that it was exported to.

    Attributes:
        score: A function from a batch of inputs to the scores of the classes.
        has_same_scores: Whether the scores should equal the original's. If not, only their order should.
        remark: A sentence for the user about how the file differs from the original, if it does.
    """

    score: Callable[[Tensor], Tensor]
    has_same_scores: bool = True
    remark: str = ""


class _Served(nn.Module):
    """A run's network followed by its read-out, which turns features into class scores.

    The read-out is fitted once here, so that the exported file holds class means but nothing of the replay memory.
    """

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        self.network = model.network
        self.scorer = model.readout.fit(model.network, model.features, model.labels)
        self.eval()

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the class scores for a batch."""
        return self.scorer(self.network.backbone(inputs))


def _trace(model: TrainedModel) -> torch.export.ExportedProgram:
    """Trace the model with `torch.export`, for batches of any size."""
    example_batch = torch.zeros(2, *model.shape)  # The tracer would treat a batch size of 1 as fixed.
    any_batch_size = {0: torch.export.Dim("batch")}
    program = torch.export.export(_Served(model), (example_batch,), dynamic_shapes=(any_batch_size,), strict=False)
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)  # It would reveal paths on this machine.
    return program


def write_pt2(model: TrainedModel, path: Path, metadata: str) -> ExportedModel:
    """Write the model with `torch.export`, with the JSON `metadata` as an extra file, and load it again."""
    with _silence_exporter():
        buffer = BytesIO()  # On a full disk, torch's own file writer would abort the process.
        torch.export.save(_trace(model), buffer, extra_files={f"{METADATA_KEY}.json": metadata})
        path.write_bytes(buffer.getbuffer())
        return ExportedModel(torch.export.load(path).module())


def write_onnx(model: TrainedModel, path: Path, metadata: str) -> ExportedModel:
    """Write the model and its JSON `metadata` as ONNX into an empty folder, and open the file with onnxruntime."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Otherwise onnxruntime reports its use over the network.
    import onnxruntime

    with _silence_exporter():
        program = torch.onnx.export(
            _trace(model),
            dynamic_shapes=({0: "batch"},),
            input_names=["inputs"],
            output_names=["scores"],
            opset_version=ONNX_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # These are stack traces, which would reveal paths on this machine.
    program.model.metadata_props[METADATA_KEY] = metadata
    program.save(path, external_data=False)
    has_separate_weights_file = len(list(path.parent.iterdir())) > 1
    if has_separate_weights_file:
        raise UserError("This model is too large for one ONNX file. Export it as .pt2 or .safetensors.")

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = ONNX_LOG_ONLY_FATAL
    session = onnxruntime.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])

    def score(inputs: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"inputs": inputs.numpy()})[0])

    return ExportedModel(score)


def write_safetensors(model: TrainedModel, path: Path, metadata: str) -> ExportedModel:
    """Write the model's weights and its JSON `metadata` as safetensors, and load them again.

    The format holds no code, so the run's read-out has to be expressed as the weights of a linear head.
    """
    from safetensors.torch import load, save

    network = model.network
    backbone = network.backbone
    if network.facts.get("layer_parts"):
        raise UserError(
            f"A plugin has added layers, and a .safetensors file holds no code for them. {_TRY_OTHER_FORMATS}"
        )
    if type(model.readout) not in (Readout, NearestClassMean):
        raise UserError(
            f"The read-out {type(model.readout).__name__} cannot be written as a head's weights. {_TRY_OTHER_FORMATS}"
        )
    weight, bias, is_allowed = linear_form(network, model.readout, model.features, model.labels)
    # A class that the run never predicts gets a constant, very low score.
    weight = torch.where(is_allowed[:, None], weight, 0)
    bias = torch.where(is_allowed, bias, MASKED_SCORE)
    module = _with_linear_head(network, weight, bias)
    state = {key: value.clone(memory_format=torch.contiguous_format) for key, value in module.state_dict().items()}
    path.write_bytes(save(state, {"format": "pt", METADATA_KEY: metadata}))

    # A `state_dict` also carries the layers' version numbers. The file cannot, so its tensors are put into a real one.
    loaded_state = module.state_dict()
    loaded_state.clear()
    loaded_state.update(load(path.read_bytes()))
    module.eval().load_state_dict(loaded_state, strict=True)

    def score(inputs: Tensor) -> Tensor:
        outputs = module(backbone.prepare(inputs) if isinstance(backbone, AdoptedBackbone) else inputs)
        return getattr(outputs, "logits", outputs)

    if _normalizes_features(model):
        remark = (
            "The run scales its features to length 1 and this file cannot, so its scores differ from the run's, but "
            "rank the classes in the same order."
        )
        return ExportedModel(score, has_same_scores=False, remark=remark)
    is_users_own_module = isinstance(backbone, AdoptedBackbone) and backbone.origin is None
    return ExportedModel(score, has_same_scores=not is_users_own_module)  # Such a module may end in a softmax.


def _normalizes_features(model: TrainedModel) -> bool:
    """Return whether the model scales features to length 1 before scoring them, which a linear head cannot do."""
    uses_class_means = isinstance(model.readout, NearestClassMean) and len(model.labels) > 0
    if uses_class_means:
        return getattr(model.readout, "normalize", False)
    return isinstance(model.network.head, CosineHead)


def _with_linear_head(network: Classifier, weight: Tensor, bias: Tensor) -> nn.Module:
    """Return the network in its original architecture, with a linear head that has this `weight` and `bias`.

    Raises:
        UserError: If a model from another library has no head that can hold them.
    """
    backbone = network.backbone
    if not isinstance(backbone, AdoptedBackbone):  # one of mindgap's built-in backbones
        classifier = Classifier(backbone, network.classes)
        classifier.head.load_state_dict({"weight": weight, "bias": bias})
        return classifier

    name = type(backbone.module).__name__
    original_head_layers = backbone.removed_layers  # They were removed from the module when the run wrapped it.
    if not original_head_layers:
        is_identity = torch.equal(weight, torch.eye(backbone.width)) and bias.allclose(0 * bias)
        if not is_identity:
            raise UserError(f"{name} has no linear head that could hold this run's read-out. {_TRY_OTHER_FORMATS}")
    head_has_bias = any("bias" in key for layer in original_head_layers.values() for key in layer.state_dict())
    if bias.any() and not head_has_bias:
        raise UserError(f"The head of {name} has no bias, but this run's read-out needs one. {_TRY_OTHER_FORMATS}")
    return backbone.module_with_head(weight, bias)


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Hide warnings, logs and standard error. torch's exporters warn about their internals, and print whole graphs."""
    previous_level = logging.root.manager.disable
    with warnings.catch_warnings(), redirect_stderr(StringIO()):
        warnings.simplefilter("ignore")
        logging.disable(logging.CRITICAL)
        try:
            yield
        finally:
            logging.disable(previous_level)


@dataclass(frozen=True)
class ExportFormat:
    """A file format that a model can be exported to.

    Attributes:
        write: A function that takes the model, a path and JSON metadata, writes the file, and reads it back.
        packages: The optional packages that it needs.
    """

    write: Callable[[TrainedModel, Path, str], ExportedModel]
    packages: tuple[str, ...] = ()


FORMATS = {
    ".onnx": ExportFormat(write_onnx, ("onnx", "onnxscript", "onnxruntime")),
    ".pt2": ExportFormat(write_pt2),
    ".safetensors": ExportFormat(write_safetensors, ("safetensors",)),
}
