"""Finding further versions of a model's weights in a checkpoint, such as an average that is not a full state_dict.

Libraries store these under any name, so they are recognised by their keys and shapes. For a model with the keys
"body.weight" and "fc.weight":

| Beside the model's state_dict | How its tensors are matched to the model's |
|---|---|
| `{"ema": {"fc.weight": b}}`, which has only some of the weights | By their keys |
| `{"ema_bodyweight": a, "ema_fcweight": b}` | By their keys, whatever became of the dots |
| `{"shadow_params": [a, b]}`, as torch_ema saves it | By their order |
| `{"groups": [[b], [a]]}` | By their values, each of which is close to one of the model's tensors |
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mindgap.models.checkpoint_file import Checkpoint, StateDict

_SEPARATORS = re.compile(r"[._/]")
_LIST_INDICES = re.compile(r"(\.\d+)+$")  # the ".0.3" of "groups.0.3"
# With Adam's usual settings, a first moment is at most 7.3 times the root of its second moment.
_MAX_MOMENT_RATIO = 10


@dataclass(frozen=True)
class WeightCopy:
    """Tensors that are shaped like some or all of the model's.

    Attributes:
        name: The dotted keys that lead to them in the file, such as "ema.shadow_params".
        tensors: The tensors, by their whole dotted paths in the file.
        keys: For each of those paths, the key of the model's tensor that it stands for. None if that is unknown.
    """

    name: str
    tensors: StateDict
    keys: dict[str, str] | None


class CopyFinder:
    """Searches a checkpoint for copies of the weights in one of its state_dicts.

    Args:
        checkpoint: The file to search.
        location: The dotted keys that lead to the state_dict.
        prefix: What a wrapper has put before the model's keys in that state_dict.
        model: The model, which tells the parameters from the buffers.
        known_paths: The paths of the tensors that are accounted for, such as the model's own.
    """

    def __init__(
        self, checkpoint: Checkpoint, location: str, prefix: str, model: nn.Module, known_paths: Collection[str]
    ) -> None:
        self._prefix = prefix
        self._state = checkpoint.state_dicts[location]
        self._locations = checkpoint.state_dicts.keys()
        self._key_by_own_path = {f"{location}.{key}".lstrip("."): key for key in self._state}
        self._unexplained = {
            path: tensor
            for path, tensor in checkpoint.find_all_tensors().items()
            if path not in known_paths and tensor.is_floating_point()
        }
        model_keys = model.state_dict(prefix=prefix).keys()
        # A list that is stored inside the state_dict, as "shadow.0" and "shadow.1", is no part of what it may copy.
        self._float_keys = [
            key
            for key, tensor in self._state.items()
            if tensor.is_floating_point() and (key in model_keys or not _LIST_INDICES.search(key))
        ]

        # These lists are in the order of `model.parameters()`, which names a tied weight only once.
        parameters = {prefix + name: parameter for name, parameter in model.named_parameters()}
        self._parameter_keys = [key for key in self._float_keys if key in parameters]
        self._trainable_keys = [key for key in self._parameter_keys if parameters[key].requires_grad]
        # Whatever the model does not know may be a parameter too, such as a head that fine-tuning added.
        self._possible_parameter_keys = [key for key in self._float_keys if key in parameters or key not in model_keys]

    def find(self) -> list[WeightCopy]:
        """Return all the copies, except those that are an optimizer's moments."""
        copies: list[WeightCopy] = []
        for search in (self._find_by_keys, self._find_in_lists, self._find_in_dicts):
            for copy in search():
                if copy.tensors.keys() <= self._unexplained.keys():  # Otherwise an earlier copy has its tensors.
                    copies.append(copy)
                    for path in copy.tensors:
                        del self._unexplained[path]
        return _without_moments(copies)

    def _find_by_keys(self) -> Iterator[WeightCopy]:
        """Yield the groups of tensors whose paths are one common start followed by the model's keys."""
        keys_by_spelling = defaultdict(list)
        for key in self._float_keys:
            for spelling in {_SEPARATORS.sub("", key), _SEPARATORS.sub("", key.removeprefix(self._prefix))}:
                keys_by_spelling[spelling].append(key)

        keys_by_start: dict[str, dict[str, str]] = defaultdict(dict)
        for path, tensor in self._unexplained.items():
            for cut in (0, *(separator.end() for separator in _SEPARATORS.finditer(path))):
                for key in keys_by_spelling.get(_SEPARATORS.sub("", path[cut:]), ()):
                    is_itself = self._key_by_own_path.get(path) == key
                    is_worse_match = path in keys_by_start[path[:cut]] and not path.endswith(key)
                    if tensor.shape == self._state[key].shape and not is_itself and not is_worse_match:
                        keys_by_start[path[:cut]][path] = key

        for start in sorted(keys_by_start, key=len):
            keys = keys_by_start[start]
            if keys and keys.keys() <= self._unexplained.keys() and self._is_whole_group(start, keys):
                yield WeightCopy(start[:-1], {path: self._unexplained[path] for path in keys}, keys)

    def _is_whole_group(self, start: str, keys: dict[str, str]) -> bool:
        """Return whether the tensors that match under the path `start` are a copy, and not part of another network."""
        if self._parameter_keys and set(keys.values()) >= set(self._parameter_keys):
            return True
        group = {path: tensor for path, tensor in self._unexplained.items() if path.startswith(start) and tensor.ndim}
        if not group or not group.keys() <= keys.keys():
            return False
        # A single layer inside the model's own state_dict is more likely a second head, such as "aux.fc".
        is_outside = self._key_by_own_path.keys().isdisjoint(group)
        return is_outside or sum(tensor.ndim > 1 for tensor in group.values()) > 1

    def _find_in_lists(self) -> Iterator[WeightCopy]:
        """Yield the lists of tensors that fit the model. Nested lists count as one, if together they fit."""
        lists: dict[str, StateDict] = defaultdict(dict)
        for path, tensor in self._unexplained.items():
            if indices := _LIST_INDICES.search(path):
                for cut in range(indices.start(), len(path)):
                    if path[cut] == ".":
                        lists[path[:cut]][path] = tensor
        for name in sorted(lists, key=len):
            # A list of equal vectors is more likely a statistic of each class or epoch.
            if _has_matrix(lists[name]) or _has_several_shapes(lists[name]):
                yield from self._match_unnamed(name, lists[name])

    def _find_in_dicts(self) -> Iterator[WeightCopy]:
        """Yield the dicts of tensors that fit the model, although their keys are not the model's."""
        dicts: dict[str, StateDict] = defaultdict(dict)
        for path, tensor in self._unexplained.items():
            if path not in self._key_by_own_path:
                dicts[self._dict_that_holds(path)][path] = tensor
        for name, tensors in dicts.items():
            # Tensors of a single shape are more likely an optimizer's state for one parameter.
            if name and _has_matrix(tensors) and _has_several_shapes(tensors):
                yield from self._match_unnamed(name, tensors)

    def _dict_that_holds(self, path: str) -> str:
        """Return the path of the dict that a tensor is in. The tensor's own key may have dots too."""
        parent = path.rpartition(".")[0]
        ancestor = parent
        while ancestor and ancestor not in self._locations:
            ancestor = ancestor.rpartition(".")[0]
        return ancestor or parent

    def _match_unnamed(self, name: str, tensors: StateDict) -> Iterator[WeightCopy]:
        """Yield the tensors as a copy if the model has a tensor of the same shape for each, and otherwise nothing."""
        model_shapes = Counter(self._state[key].shape for key in self._float_keys)
        without_scalars = {path: tensor for path, tensor in tensors.items() if tensor.ndim}  # such as a decay
        for group in (tensors, without_scalars):
            if Counter(tensor.shape for tensor in group.values()) <= model_shapes:
                values = list(group.values())
                keys = self._keys_by_order(values) or self._keys_by_value(values)
                yield WeightCopy(name, group, dict(zip(group, keys, strict=True)) if keys else None)
                return

    def _keys_by_order(self, tensors: list[Tensor]) -> list[str] | None:
        """Return the key of each tensor if they are in the model's order and can be placed in only one way."""
        shapes = [tensor.shape for tensor in tensors]
        for keys in (self._possible_parameter_keys, self._parameter_keys, self._trainable_keys, self._float_keys):
            if shapes == [self._state[key].shape for key in keys]:
                return keys
        # Some layers were frozen. It is clear which, if matching from the front and from the back gives the same.
        from_front = self._first_keys_with(shapes, self._possible_parameter_keys)
        from_back = self._first_keys_with(shapes[::-1], self._possible_parameter_keys[::-1])
        return from_front if len(from_front) == len(shapes) and from_front == from_back[::-1] else None

    def _first_keys_with(self, shapes: list[torch.Size], keys: list[str]) -> list[str]:
        """Return the first of `keys` that has the first shape, the next after it that has the second, and so on."""
        found: list[str] = []
        for key in keys:
            if len(found) < len(shapes) and self._state[key].shape == shapes[len(found)]:
                found.append(key)
        return found

    def _keys_by_value(self, tensors: list[Tensor]) -> list[str] | None:
        """Return the key of each tensor if it is much closer to one of the model's than to any other of its shape."""
        keys = []
        for tensor in tensors:
            distances = sorted(
                (torch.dist(tensor.float(), self._state[key].float()).item(), key)
                for key in self._possible_parameter_keys
                if self._state[key].shape == tensor.shape
            )
            if not distances or (len(distances) > 1 and not 2 * distances[0][0] < distances[1][0]):
                return None
            keys.append(distances[0][1])
        return keys if len(set(keys)) == len(keys) else None


def _has_matrix(tensors: StateDict) -> bool:
    return any(tensor.ndim > 1 for tensor in tensors.values())


def _has_several_shapes(tensors: StateDict) -> bool:
    return len({tensor.shape for tensor in tensors.values() if tensor.ndim}) > 1


def _without_moments(copies: list[WeightCopy]) -> list[WeightCopy]:
    """Leave out each pair of copies that holds Adam's moments, as a script may save them without the optimizer."""
    moments = set()
    for first in copies:
        for second in copies:
            if _are_moments(list(first.tensors.values()), list(second.tensors.values())):
                moments |= {first.name, second.name}
    return [copy for copy in copies if copy.name not in moments]


def _are_moments(means: list[Tensor], squares: list[Tensor]) -> bool:
    """Return whether two lists can be running means of some gradients and of their squares."""
    if [mean.shape for mean in means] != [square.shape for square in squares]:
        return False
    # The root of a negative number is NaN, so the comparison fails for it.
    are_bounded = all(
        (mean.float().abs() <= _MAX_MOMENT_RATIO * square.float().sqrt() + 1e-12).all()
        for mean, square in zip(means, squares, strict=True)
    )
    return are_bounded and any((mean < 0).any() for mean in means)
