"""The names that papers use for strategies, benchmarks, settings and read-outs, for `mindgap report --paper-names`."""

from mindgap.metrics.history import LIVE

_STRATEGY_NAMES = {
    "aar": "AAR",
    "ace": "ER-ACE",
    "agem": "A-GEM",
    "angular": "Angular",
    "derpp": "DER++",
    "er": "ER",
    "ewc": "EWC",
    "finetune": "Fine-tuning",
    "gem": "GEM",
    "icarl": "iCaRL",
    "joint": "Joint",
    "lpr": "LPR",
    "lpr_online": "Online LPR",
    "lpr_released": "Released LPR",
    "lwf": "LwF",
    "mir": "MIR",
    "ncm": "NCM",
    "steady": "Steady",
    "steady_classic": "Classic Steady",
}
BUILT_IN_STRATEGIES = frozenset(_STRATEGY_NAMES)
_BENCHMARK_NAMES = {
    "cifar100": "CIFAR-100",
    "clrs": "CLRS",
    "mini_imagenet": "mini-ImageNet",
    "rotated_mnist": "Rotated MNIST",
    "split_cifar10": "Split CIFAR-10",
    "split_fashion_mnist": "Split Fashion-MNIST",
    "split_mnist": "Split MNIST",
    "tiny_imagenet": "Tiny ImageNet",
}
_SETTING_SYMBOLS = {"lr": "η", "omega": "ω", "omega0": "ω₀", "scale": "s"}
_READOUT_NAMES = {LIVE: "live", "ema": "averaged", "ncm": "NCM", "ema_ncm": "averaged NCM", "task_aware": "task-aware"}


def paper_strategy_name(strategy: str) -> str:
    """Return a strategy's usual name, such as "ER-ACE" for `ace`. A user's own strategy keeps its name."""
    return _STRATEGY_NAMES.get(strategy, strategy)


def paper_benchmark_title(title: str) -> str:
    """Return a title such as "cifar100 (benchmark.fade=10)" with the benchmark's usual name, if it has one."""
    benchmark, space, details = title.partition(" ")
    return _BENCHMARK_NAMES.get(benchmark, benchmark) + space + details


def paper_setting_name(key: str, strategy: str) -> str:
    """Return a setting's symbol if it has one, or else its key in words, without the strategy's prefix."""
    if key in _SETTING_SYMBOLS:
        return _SETTING_SYMBOLS[key]
    return key.removeprefix("parts.").removeprefix(f"{strategy}.").replace("_", " ")


def paper_readout_suffix(strategy: str, readout: str) -> str:
    """Return the words that mark an extra read-out, such as ", averaged"."""
    if (strategy, readout) == ("ncm", "ema_ncm"):
        return f", {_READOUT_NAMES['ema']}"  # the method's name already says NCM
    return f", {_READOUT_NAMES.get(readout, readout)}"
