"""One LightningModule for each built-in continual-learning method.

The classes share all their code with `Strategy`, and differ only in their components (the stream, the loss and so
on). Each reads those from its file in conf/strategy/, and any of them can be replaced by a keyword argument.

```python
from mindgap.models.classifier import Classifier
from mindgap.models.networks import MLP
from mindgap.training.strategies import ER, Steady

network = Classifier(MLP(shape=(1, 28, 28)), classes=list("0123456789"))
replay = ER(network, lr=0.05)
steady = Steady.from_overrides(network, "benchmark=split_mnist")
```

Two sources recur below. "The LPR thesis" is O. Hage, *Mind the Gap: Layerwise Proximal Replay for Stable Continual
Learning* (2025). "The AAR paper" is the ICLR 2025 submission *Stabilize Continual Learning with Hyper Spherical
Replay*.
"""

from typing import Any, ClassVar

from typing_extensions import Self

from mindgap.config.parts import STRATEGY_COMPONENTS, strategy_arguments, strategy_settings
from mindgap.models.classifier import Classifier
from mindgap.training.strategy import Strategy


class _NamedStrategy(Strategy):
    """A strategy whose default components come from the file conf/strategy/NAME.yaml.

    The constructor does not know the benchmark, so it leaves out the presets that depend on the benchmark and the
    model, such as the learning rate. `from_overrides` includes them.

    Args:
        model: The network to train.
        **arguments: Any keyword arguments of `Strategy`. They replace the method's default components.

    Attributes:
        name: The method's name on the command line, as in `strategy=NAME`.
    """

    name: ClassVar[str]

    def __init__(self, model: Classifier, **arguments: Any) -> None:
        has_all_components = arguments.keys() >= set(STRATEGY_COMPONENTS)
        if not has_all_components:
            arguments = self.recipe() | arguments
        super().__init__(model, **arguments)

    @classmethod
    def recipe(cls) -> dict[str, Any]:
        """Build the method's default components, without the presets that depend on the benchmark and the model.

        Returns:
            The keyword arguments `stream`, `loss`, `precondition`, `schedule`, `readouts` and `parts` of `Strategy`.
        """
        arguments = strategy_arguments(strategy_settings(cls.name))
        return {keyword: component for keyword, component in arguments.items() if keyword in STRATEGY_COMPONENTS}

    @classmethod
    def from_overrides(cls, model: Classifier, *overrides: str) -> Self:
        """Build the strategy exactly as `mindgap train strategy=NAME OVERRIDES` does, presets included.

        Args:
            model: The network to train.
            *overrides: Settings as on the command line, such as "benchmark=cifar100" or "lr=0.05".

        Returns:
            The strategy.

        Raises:
            UserError: If a setting is invalid, or if the loss needs a cosine head and the model has none.
        """
        settings = strategy_settings(cls.name, list(overrides))
        extra_arguments = {key: value for key, value in settings.strategy.items() if key != "_target_"}
        return cls(model, **strategy_arguments(settings), **extra_arguments)


class Finetune(_NamedStrategy):
    """Plain fine-tuning, which trains on the current task alone and does nothing against forgetting.

    It is the lower bound in most continual-learning papers.
    """

    name = "finetune"


class Joint(_NamedStrategy):
    """Incremental joint training, which draws every batch from all the data of all tasks so far.

    It is the usual upper bound for replay, and it still shows the stability gap. It is the LPR thesis's baseline.
    """

    name = "joint"


class LPRStrategy(_NamedStrategy):
    """Layerwise Proximal Replay (LPR) on top of joint training, as the text of the LPR thesis describes it.

    Each layer's gradient is multiplied by P = (I + ω ZᵀZ)⁻¹, where Z holds the layer's inputs on examples of the
    finished tasks. An update then changes the layer's outputs on those examples as little as it can. P is computed
    again at each task switch, for all layers but the head. The method is due to Yoo et al. (2024).
    """

    name = "lpr"


class LPRReleased(_NamedStrategy):
    """Layerwise Proximal Replay as in the released code of the LPR thesis, which produced its tables.

    It differs from `LPRStrategy` in two ways. It also uses examples of the task that starts, and it takes a hidden
    layer's inputs before the ReLU. It works only with the MLP.
    """

    name = "lpr_released"


class LPROnline(_NamedStrategy):
    """Layerwise Proximal Replay in its original form, on top of experience replay.

    It preconditions every layer with its bias, and computes the preconditioners again from the replay memory every
    `refresh` updates. See Yoo et al. (2024), *Layerwise Proximal Replay: A Proximal Point Method for Online Continual
    Learning*.
    """

    name = "lpr_online"


class ER(_NamedStrategy):
    """Experience replay, which adds examples from a small memory to every batch of the current task.

    The memory is filled by reservoir sampling. See Chaudhry et al. (2019), *On Tiny Episodic Memories in Continual
    Learning*.
    """

    name = "er"


class NCM(_NamedStrategy):
    """Experience replay that predicts with the nearest class mean (NCM) instead of the head.

    It trains as `ER` does. At each evaluation, the class means are computed from the features of the memory. See Mai
    et al. (2021), *Supervised Contrastive Replay: Revisiting the Nearest Class Mean Classifier in Online
    Class-Incremental Continual Learning*.
    """

    name = "ncm"


class ACE(_NamedStrategy):
    """Experience replay with asymmetric cross-entropy (ER-ACE), from Caccia et al. (2022).

    In the loss, examples of the current task compete only among their batch's classes and the classes not yet seen, so
    they do not push the old classes down. Replayed examples compete among all classes.
    """

    name = "ace"


class Angular(_NamedStrategy):
    """Experience replay with angular logits at a fixed scale, from the AAR paper.

    A class's logit is `scale` times the cosine between the features and that class's weight vector. The model needs a
    cosine head.
    """

    name = "angular"


class AAR(_NamedStrategy):
    """Adaptive Angular Replay, from the AAR paper: angular logits whose scale changes over the course of each task.

    The scale for the current task's examples starts at `s_min`, rises to `s_max` halfway, and returns. The scale for
    replayed examples does the opposite, so replay weighs most just after a task switch. The model needs a cosine head.
    """

    name = "aar"


class Steady(_NamedStrategy):
    """mindgap's own method, which combines published techniques against the stability gap.

    When training from scratch, these are replay, adaptive LPR (after Yoo et al. 2024), a learning rate that warms up
    and cools down in each task, and predictions from a moving average of the weights (Soutif-Cormerais et al. 2023).
    `from_overrides` picks other components for a trained model, and for a single pass over the data. The constructor
    always gives those for training from scratch, with `lr=0.1` and `omega=1`.
    """

    name = "steady"


class DERPlusPlus(_NamedStrategy):
    """Dark Experience Replay (DER++), from Buzzega et al. (2020).

    The memory also stores each example's logits. The loss gains the mean squared difference from those logits on one
    draw from the memory, and the cross-entropy on another.
    """

    name = "derpp"


class AGEM(_NamedStrategy):
    """Averaged Gradient Episodic Memory (A-GEM), from Chaudhry et al. (2019).

    If the gradient conflicts with the gradient on a sample of the memory, the conflicting component is removed.
    """

    name = "agem"


class GEM(_NamedStrategy):
    """Gradient Episodic Memory, from Lopez-Paz and Ranzato (2017).

    The gradient is projected so that, to first order, it raises no earlier task's loss on the memory.
    """

    name = "gem"


class MIR(_NamedStrategy):
    """Maximally Interfered Retrieval, from Aljundi et al. (2019).

    It replays the examples in the memory whose loss would rise most after an SGD step on the current task's batch.
    """

    name = "mir"


class EWC(_NamedStrategy):
    """Elastic Weight Consolidation, from Kirkpatrick et al. (2017).

    A quadratic penalty keeps each weight near its value at the end of each finished task, in proportion to its Fisher
    information for that task. Nothing is replayed.
    """

    name = "ewc"


class LwF(_NamedStrategy):
    """Learning without Forgetting, from Li and Hoiem (2017).

    On the current task's examples, the outputs for the earlier classes are distilled from a copy of the model that was
    made at the task switch. Nothing is replayed.
    """

    name = "lwf"


class ICaRL(_NamedStrategy):
    """Incremental Classifier and Representation Learning (iCaRL), from Rebuffi et al. (2017).

    It trains on the current task and the memory together, with a sigmoid for each class. The old classes' targets are
    the outputs from before the task. It predicts the nearest class mean. Give its data module `memory=Herding()`.
    """

    name = "icarl"
