"""Checks that a network is what the theorems assume: a fixed function of one row."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from pacbayes.errors import PACBayesError
from pacbayes.nn.conversion import tensors
from pacbayes.runtime import full_precision

MIXES = "mixes the rows of a batch in eval mode, so a row's prediction depends on other rows"


def refuse(problems: Sequence[str]) -> None:
    if problems:
        listed = "; ".join(dict.fromkeys(problems))
        raise PACBayesError(f"This network cannot be certified: {listed}.")


def predictions(logits: Tensor) -> Tensor:
    """The class of each row. argmax would quietly pick one for NaN."""
    if not bool(logits.isfinite().all()):
        raise PACBayesError(
            "The network gave NaN or infinite logits. Check the scale of the inputs, lower the "
            "learning rate or the prior's std, and mask classes with a large finite number."
        )
    return logits.argmax(dim=1).cpu()


def close(a: Tensor, b: Tensor, tolerance: float = 1e-3) -> bool:
    """Equal but for rounding, on the scale of the differences between entries."""
    if a.shape != b.shape:
        return False
    a, b = a.double(), b.double()
    allowed = tolerance * (b.max() - b.min()) + 1e-5 * b.abs().max()
    return not bool(((a - b).abs() > allowed).any())


def jittered(network: nn.Module, names: Sequence[str]) -> nn.Module:
    """A copy with noise on the named parameters, since zero weights would hide what feeds them."""
    network = copy.deepcopy(network).eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in map(network.get_parameter, names):
            if parameter.is_floating_point():
                fan_in = parameter[0].numel() if parameter.ndim > 1 else 100
                noise = torch.randn(parameter.shape, generator=generator)
                parameter.add_(noise, alpha=0.3 / fan_in**0.5)
    return network


def find_problems(network: nn.Module, rows: Tensor, *, classes: int) -> list[str]:
    """Run a disposable ``network`` on a few rows and list all that rules out a certificate."""
    problems = [
        f"{name} holds NaN or infinite values"
        for name, tensor in tensors(network).items()
        # A buffer may be an attention mask, for which minus infinity is usual.
        if (~tensor.isfinite() if isinstance(tensor, nn.Parameter) else tensor.isnan()).any()
    ]
    problems += [
        f"{_label(path, module)} {MIXES}"
        for path, module in network.named_modules()
        if isinstance(module, _BatchNorm) and module.running_mean is None
    ]
    before = {name: tensor.clone() for name, tensor in tensors(network).items()}
    try:
        with full_precision():
            logits = network(rows.clone())
            if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(rows):
                got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
                return [*problems, f"it must return logits of shape (rows, classes), not {got}"]
            if logits.shape[1] < max(classes, 2):
                problems.append(f"it gives {logits.shape[1]} logits for {max(classes, 2)} classes")
            if not logits.isfinite().all():
                return [*problems, "it gives NaN or infinite logits"]
            problems += _dependence_problems(network, rows)
    except (RuntimeError, TypeError, IndexError, ValueError, AssertionError) as error:
        reason = str(error).strip().partition("\n")[0]
        shape = tuple(rows.shape[1:])
        return [*problems, f"it fails on {rows.dtype} rows of shape {shape} ({reason})"]
    return problems + [
        f"{name} changes when the network runs in eval mode"
        for name, tensor in tensors(network).items()
        if name not in before or not torch.equal(tensor.nan_to_num(), before[name].nan_to_num())
    ]


Trace = Mapping[str, tuple[Any, Any]]


def _dependence_problems(network: nn.Module, rows: Tensor) -> list[str]:
    logits, trace = _traced(network, rows)
    everyone, half = torch.arange(len(rows)), (len(rows) + 1) // 2
    batches = (
        (everyone, "is random, or keeps state, in eval mode"),
        (everyone * (everyone < half), MIXES),  # Other companions,
        (everyone[:1], MIXES),  # none,
        (everyone.flip(0), MIXES),  # and another place in the batch.
    )
    for index, fault in batches:
        got, other = _traced(network, rows[index])
        if not close(got, logits[index], 1e-3 if fault is MIXES else 1e-6):
            return [f"{label} {fault}" for label in _culprits(trace, other, index, len(rows))]
    return []


def _traced(network: nn.Module, rows: Tensor) -> tuple[Tensor, Trace]:
    """The logits, and each module's first input and its output, innermost module first."""
    trace: dict[str, tuple[Any, Any]] = {}
    labels = {module: _label(path, module) for path, module in network.named_modules()}
    entered: dict[nn.Module, Any] = {}

    def snapshot(value: Any) -> Any:
        plain = isinstance(value, Tensor) and value.ndim and not value.is_nested
        return value.clone() if plain else None

    def enter(module: nn.Module, args: tuple[Any, ...]) -> None:
        entered[module] = snapshot(args[0]) if args else None

    def leave(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        trace.setdefault(labels[module], (entered[module], snapshot(output)))

    hooks = [module.register_forward_pre_hook(enter) for module in labels]
    hooks += [module.register_forward_hook(leave) for module in labels]
    try:
        return network(rows.clone()), trace
    finally:
        for hook in hooks:
            hook.remove()


def _culprits(first: Trace, second: Trace, index: Tensor, rows: int) -> list[str]:
    """The innermost modules that got the same rows twice, and gave different ones back."""
    found: list[str] = []
    for label, (x, y) in first.items():
        other_x, other_y = second.get(label, (None, None))
        if any(value is None for value in (x, y, other_x, other_y)) or {len(x), len(y)} != {rows}:
            continue
        if close(other_x, x[index], 1e-5) and not close(other_y, y[index], 1e-5):
            path = label.partition(" ")[0]
            if not any(inner.startswith(f"{path}.") or path == "the" for inner in found):
                found.append(label)
    return found or ["the network"]


def _label(path: str, module: nn.Module) -> str:
    return f"{path or 'the network'} ({type(module).__name__})"
