"""The fuzzer's trials: one for each operation and each perturbation, and then random ones."""

import inspect
import zlib
from random import Random

import pytest
import torch
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

import boundprop as bp
from boundprop import layers
from boundprop.rounding import standard_arithmetic
from soundness import networks
from soundness.checks import CASES, Setting, Trial, counts
from soundness.networks import ACTIVATIONS, AFFINE, MAGNITUDES
from soundness.specifications import PERTURBATIONS

# torch warns that an even kernel with padding="same" costs a copy.
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

# Convolutions and ReLUs get extra weight: the most intricate code serves them.
operations = st.one_of(
    st.sampled_from(list(AFFINE)),
    st.sampled_from(list(ACTIVATIONS)),
    st.sampled_from(["relu", "relu", "conv", "same", "block"]),
)
trials = st.builds(
    Trial,
    layers=st.lists(operations, min_size=1, max_size=7).map(tuple),
    perturbations=st.lists(st.sampled_from(list(PERTURBATIONS)), min_size=1, max_size=3).map(tuple),
    magnitudes=st.sampled_from(MAGNITUDES),
    seed=st.integers(0, 2**32 - 1),
)


@pytest.mark.parametrize("name", [*AFFINE, *ACTIVATIONS])
def test_each_operation(name):
    """Few parameters give tight bounds, which even a small mistake in a layer breaks."""
    number = zlib.crc32(name.encode())
    narrow = Random(number).choice(["light", "kernel", "mix"])
    Trial(("same", "relu", name, "conv", "relu"), (narrow,), "unit", number).run()


@pytest.mark.parametrize("name", PERTURBATIONS)
@pytest.mark.parametrize("before", [(), ("light",)], ids=["alone", "after light"])
def test_each_perturbation(name, before):
    number = zlib.crc32(name.encode()) + len(before)
    Trial(("conv", "relu"), (*before, name), "unit", number).run()


@pytest.mark.parametrize("name", ["rotate", "scale", "light", "mix", "blur", "linf", "l2"])
def test_a_deeper_search(name):
    """On a small network, the search has time to close in on the worst witness."""
    trial = Trial(("dense", "relu", "dense", "relu"), (name,), "unit", zlib.crc32(name.encode()))
    Setting(trial).check_search(timeout=0.15, domains=[None])


@pytest.mark.parametrize("name", ["relu", "prelu", "hardtanh", "tanh"])
def test_optimised_slopes(name):
    number = zlib.crc32(name.encode())
    setting = Setting(Trial(("conv", name, "dense", name), ("light", "linf"), "unit", number))
    with standard_arithmetic():
        setting.check_domain(bp.Crown(steps=2))


def test_random_trials(pytestconfig, capsys):
    option = pytestconfig.getoption
    phases = [Phase.generate, Phase.shrink] if option("fuzz_shrink") else [Phase.generate]

    @seed(option("fuzz_seed"))
    @settings(max_examples=-(-option("fuzz_cases") // CASES), phases=phases)
    @given(trials)
    def fuzz(trial):
        trial.run()

    counts.clear()
    fuzz()
    with capsys.disabled():
        print("\nno violation:", ", ".join(f"{n:,} {what}" for what, n in counts.items()))
    assert counts["cases"] >= option("fuzz_cases")
    assert counts["cases with a finite bound"] > 0.8 * counts["cases"]


def concrete(base, module):
    found = (getattr(module, name) for name in module.__all__)
    return {
        kind
        for kind in found
        if inspect.isclass(kind) and issubclass(kind, base) and not inspect.isabstract(kind)
    }


def test_no_layer_or_perturbation_is_left_out():
    images, random = torch.rand(2, 2, 6, 6), Random(0)
    drawn = {type(make(random, images)) for make in PERTURBATIONS.values()}
    assert drawn == concrete(bp.Perturbation, bp)
    modules = [
        networks.build(random, ["relu", name], "unit", images) for name in AFFINE | ACTIVATIONS
    ]
    imported = {type(node.layer) for module in modules for node in bp.load(module, (2, 6, 6)).nodes}
    assert imported >= concrete(layers.Affine | layers.Activation, layers)
