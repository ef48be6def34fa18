"""A network as a file that runs with torch alone, or with onnxruntime."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pacbayes.certifier.networks import Factory, made_up_rows, same_logits
from pacbayes.certifier.rows import chunks
from pacbayes.support.devices import full_precision
from pacbayes.support.errors import PACBayesError, first_line
from pacbayes.support.files import check_absent, write_file


def export(network: nn.Module, example: Tensor) -> bytes:
    """The ``.pt2`` archive of ``network``, for any batch size.

    The archive stores ``example``, which must therefore be made up and never a user's rows.
    """
    with tracing():
        return _export(network.to(memory_format=torch.contiguous_format), example)


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """A failed export prints whole graphs. This makes it one line."""
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, ("torch", "torch.onnx", "onnxscript")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        _agree_on_tf32(stack)
        try:
            yield
        except Exception as error:  # Tracing a user's code can fail with any exception.
            reason = first_line(error)[:200]
            raise PACBayesError(f"{type(error).__name__}: {reason}") from error


def _agree_on_tf32(stack: contextlib.ExitStack) -> None:
    """``torch.export`` reads cuDNN's old TF32 switch, which raises if the new ones differ."""
    cudnn: Any = torch.backends.cudnn
    try:
        bool(cudnn.allow_tf32)
    except RuntimeError:
        for switch in (cudnn.conv, cudnn.rnn):
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        cudnn.allow_tf32 = True


def _export(network: nn.Module, example: Tensor) -> bytes:
    batch = torch.export.Dim.DYNAMIC
    program = torch.export.export(network, (example.clone(),), dynamic_shapes=({0: batch},))
    for node in program.graph.nodes:
        # Local paths and object addresses: private, and different on every run.
        for key in ("stack_trace", "from_node"):
            node.meta.pop(key, None)
    exported = program.module()
    for size in (1, 5):
        rows = made_up_rows(example)[:size]
        if not same_logits(exported(rows.clone()), network(rows.clone())):
            raise ValueError(f"the exported network gives other logits at batch size {size}")
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    return buffer.getvalue()


def export_onnx(
    run: str | Path,
    make_network: Factory | str | None = None,
    *,
    output: str | Path | None = None,
    check: str | Path | None = None,
) -> int:
    """Write a run's deployed network, with any decision, for onnxruntime and ``Service``.

    Args:
        run: the run's folder.
        make_network: as for ``load``.
        output: a new file; by default ``deployed.onnx`` in that folder.
        check: a file of inputs on which the export must give the certified network's answers.

    Returns:
        How many rows were compared: made-up ones, and those of ``check``.
    """
    from pacbayes.data.inputs import read_inputs
    from pacbayes.runs.result import load  # It imports this module.
    from pacbayes.runs.serving import ONNX_FILE, run_digest

    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise PACBayesError('ONNX needs its extra: pip install ".[onnx]".')
    import onnxruntime

    result, folder = load(run, make_network), Path(run).expanduser()
    network, example = result.network(), result.posterior.prior.example
    given = None if check is None else read_inputs(check, result.inputs)[0]
    path = Path(output or folder / ONNX_FILE)
    check_absent(path.parent, [path.name], advice="Delete it, or choose another name with -o.")
    try:
        with tracing():
            program = torch.onnx.export(
                network.to(memory_format=torch.contiguous_format),
                (example.clone(),),
                input_names=["inputs"],
                output_names=["outputs"],
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
                verbose=False,
            )
            assert program is not None
            model = program.model_proto
            for node in model.graph.node:
                del node.metadata_props[:]  # Local paths.
            model.metadata_props.add(key="run", value=run_digest(folder))
            content = model.SerializeToString()
            session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except PACBayesError as error:
        raise PACBayesError(f"This network cannot be written as ONNX ({error}).") from error

    compared, rows = 0, made_up_rows(example)
    batches = [rows[:1], rows]
    if rows.is_floating_point():  # Signed numbers, and whole ones such as a category's code.
        batches += [scale * rows for scale in (-3, 100)] + [(n * rows).floor() for n in (3, 12)]
    for batch in chain(batches, () if given is None else chunks(given)):
        with full_precision():
            expected = network(batch.clone())
        got = torch.from_numpy(session.run(None, {"inputs": batch.contiguous().numpy()})[0])
        if not same_logits(got, expected) or not torch.equal(got.argmax(1), expected.argmax(1)):
            raise PACBayesError(
                "onnxruntime gives other predictions than the certified network, so nothing was "
                "written. Deploy the .pt2 file."
            )
        compared += len(batch)
    write_file(path, content)
    return compared
