"""A posterior's step leaves the host free: it reads nothing back, and compiles as one graph."""

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision
from torch import nn

import pacbayes as pb
from pacbayes import risks
from pacbayes.support.runtime import Runtime
from pacbayes.training.module import READ_INTERVAL
from pacbayes.training.trainer import train
from tests.certifier.test_networks import flat, twice
from tests.support import Operations, blobs, small_mlp

CASES = {
    "per batch": {"sampling": "per_batch"},
    "per row": {"sampling": "per_row"},
    "cross-entropy": {"surrogate": "cross_entropy", "objective": "lambda"},
    "convolution": {"make": lambda: flat(nn.Conv2d(1, 1, 2), 4), "shape": (1, 3, 3)},
    "opaque": {"make": twice},
    "learnt std": {"prior": {"learn_std": "layer"}},
    "laplace": {"prior": {"family": "laplace"}},
    "classes": {"risk": risks.ClassError()},
    "cost": {"risk": risks.Cost(matrix={1: {0: 10}})},
    "regression": {"risk": risks.SquaredError(cap=1), "make": lambda: nn.Linear(4, 1)},
}


def module_of(*, make=small_mlp, shape=(4,), risk="error", prior=(), **settings):
    split = pb.Split(blobs(80, shape=shape))
    prior = pb.PriorSettings(epochs=0, relative_std=0.3, **dict(prior))
    prior = pb.learn_prior(make, split, prior, risk=risk)
    return pb.PACBayesModule(pb.Posterior(prior), split, pb.PosteriorSettings(**settings))


class Watch(pl.Callback):
    """Counts all that happens from the start of the third step to the start of the sixth."""

    def __init__(self):
        self.seen = Operations()

    def on_train_batch_start(self, trainer, module, batch, number):
        if number == 2:
            self.seen.__enter__()
        if number == 5:
            self.seen.__exit__(None, None, None)


@pytest.mark.parametrize("name", CASES)
def test_no_step_through_lightning_reads_a_value_back(name):
    watch = Watch()
    train(module_of(**CASES[name], epochs=1, batch_size=5, callbacks=watch))
    assert watch.seen.counts["_fused_sgd_"] == (6 if name == "learnt std" else 3)
    assert watch.seen.counts["_local_scalar_dense"] == 0


@pytest.mark.parametrize("name", CASES)
def test_a_step_keeps_to_a_device_whose_values_cannot_be_read(name):
    module = module_of(**CASES[name]).to("meta")
    module.on_train_start()
    module.loss(*next(module.batches(0))).backward()
    assert module.rows.inputs.is_meta
    assert all(p.grad.is_meta for p in module.parameters() if p.requires_grad)
    assert module.posterior.to_empty(device="cpu").device.type == "meta"


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_loss_compiles_as_one_graph_with_the_same_gradient(name, monkeypatch):
    module = module_of(**CASES[name])
    monkeypatch.setattr(module.noise, "like", lambda tensor: torch.full_like(tensor, 0.5))
    parameters = [p for p in module.parameters() if p.requires_grad]
    for parameter in parameters:
        nn.init.normal_(parameter, std=0.1, generator=torch.Generator().manual_seed(0))
    torch.compiler.reset()
    inputs, labels = next(module.batches(0))
    results = []
    for step in (
        module.estimates,
        torch.compile(module.estimates, fullgraph=True, backend="aot_eager"),
    ):
        values = step(module.posterior.features(inputs), labels, torch.tensor(1.0))
        results.append((values, torch.autograd.grad(values[0], parameters)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


def test_the_setting_compiles_once_for_a_whole_training(monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", lambda f, mode, **rest: compile(f, backend=backend, **rest)
    )
    module = module_of(compile=True, epochs=3, batch_size=10, complexity_floor=0.1)
    train(module)
    assert len(graphs) == 1
    assert module.curves[-1]["posterior/kl"] > 0


def test_a_loop_of_ones_own_learns_of_divergence_within_a_few_steps():
    module = module_of()
    nn.init.constant_(module.posterior.gaussians["0.weight"].shift, 1e3)
    batch = next(module.batches(0))
    for _ in range(READ_INTERVAL - 1):
        module.loss(*batch)
    with pytest.raises(pb.PACBayesError, match=r"diverged: its KL is .* nats"):
        module.loss(*batch)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("accumulated", "wanted"), [(1, "reduce-overhead"), (2, "default"), (None, "default")]
)
def test_cuda_graphs_are_used_only_where_no_gradient_accumulates(accumulated, wanted, monkeypatch):
    modes = set()
    monkeypatch.setattr(
        torch, "compile", lambda f, mode, **_: lambda *args: modes.add(mode) or f(*args)
    )
    module = module_of(compile=True, epochs=1, batch_size=10)
    if accumulated:
        train(module, Runtime(trainer={"accumulate_grad_batches": accumulated}))
    else:
        module.loss(*next(module.batches(0)))
    assert modes == {wanted}


@pytest.mark.filterwarnings("ignore")
def test_float16_training_recovers_from_a_skipped_first_step():
    def final_kl(*plugins):
        module = module_of(batch_size=10, lr=1)
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = pl.Trainer(max_epochs=8, accelerator="cpu", plugins=list(plugins), **options)
        trainer.fit(module)
        assert trainer.optimizers[0].defaults["fused"] == (not plugins)
        return module.curves[-1]["posterior/kl"]

    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**60, backoff_factor=2.0**-50)
    half = final_kl(MixedPrecision("16-mixed", "cpu", scaler))
    assert scaler.get_scale() == 2**10  # One step was skipped.
    assert half == pytest.approx(final_kl(), rel=0.25)


@pytest.mark.parametrize("sampling", ["per_row", "per_batch"])
def test_float16_loses_neither_a_large_kl_nor_a_small_variance(sampling):
    module = module_of(sampling=sampling, prior={"std": 1e-5})
    nn.init.constant_(module.posterior.gaussians["0.weight"].shift, 100)
    inputs, labels = next(module.batches(0))
    with torch.autocast("cpu", torch.float16):
        risk, kl = module.risk_and_kl(module.posterior.features(inputs), labels)
    (risk + kl).backward()
    assert kl.item() == pytest.approx(32 * 100**2 / 2)
    assert all(p.grad.isfinite().all() for p in module.parameters() if p.requires_grad)
