"""The kernels of a mixture against the torch back end's, given the same scores."""

import pytest
import torch

from tests.model.backends.triton.models import DEVICE, HALF, TOLERANCES, open_pair, save_checkpoint
from triolet.model._backends.torch._feed_forwards import mixture
from triolet.model._backends.triton._batch import Batch
from triolet.model._backends.triton._experts import combine, route, run_experts

pytestmark = pytest.mark.triton


def batch_of(num_rows):
    count = torch.tensor([num_rows], dtype=torch.int32, device=DEVICE)
    return Batch(*[None] * len(Batch._fields))._replace(num_rows=count)


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    """Two of five experts are chosen. Their matrices take several tiles each way."""
    shape = {"num_hidden_layers": 1, "hidden_size": 140, "intermediate_size": 35}
    with open_pair(save_checkpoint(tmp_path_factory.mktemp("oss"), "gpt-oss", **shape), HALF) as it:
        yield it.reference.weights, it.reference.architecture.layers[0].feed_forward


def test_lists_that_are_empty_or_longer_than_a_tile_match(layer):
    weights, experts = layer
    weights.biases[experts.router][:] = torch.tensor([-30, 3, 0, -30, 0])
    stream = torch.randn(19, 140, generator=torch.Generator().manual_seed(0))
    stream = stream.to(DEVICE, weights.dtype)
    x = weights.norm(stream, experts.input_norm)
    scores = weights.linear(x, experts.router)

    routing = route(weights, experts, batch_of(19), scores)
    results = run_experts(weights, experts, routing, x, 16)
    totals = combine(weights, experts, routing, results, None, scores).float()

    assert routing.lengths[[0, 1, 3]].tolist() == [0, 19, 0]
    expected = mixture(weights, experts, x, stream).float()
    assert (totals - expected).norm(dim=1).max() < TOLERANCES[HALF] / 3 * expected.norm(dim=1).min()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter computes with NumPy.
def test_each_row_gets_different_experts_whatever_its_scores_and_padding_gets_none(layer):
    weights, experts = layer
    nan, inf = torch.nan, torch.inf
    rows = [[nan] * 5, [1, 2, nan, 0, 0], [0, inf, 0, 0, 0], [0, 0, 0, 500, 0], [7] * 5, [1] * 5]
    routing = route(weights, experts, batch_of(5), torch.tensor(rows, device=DEVICE))

    lists = [own[:length].tolist() for own, length in zip(*routing[:2], strict=True)]
    assert sorted(pair for own in lists for pair in own) == list(range(10))
    assert all(len({pair // 2 for pair in own}) == len(own) for own in lists)
    assert routing.shares[:3].isnan().all()
    assert routing.shares[3:5].tolist() == [[1, 0], [0.5, 0.5]]
