"""examples/muon.py."""

import pytest
import torch

from examples import muon
from tests import reference
from tests.helpers import GPU


def by_svd(gradient):
    """Five steps applied to the singular values themselves, in float64."""
    u, s, vh = torch.linalg.svd(gradient.double().cpu(), full_matrices=False)
    s = s / s.norm()
    for _ in range(5):
        s = muon.A * s + muon.B * s**3 + muon.C * s**5
    return (u * s @ vh).to(gradient.device)


@pytest.mark.parametrize("shape", [(72, 200), (200, 72)], ids=["wide", "tall"])
def test_orthogonalize(shape, device):
    gradient = torch.randn(shape, device=device)
    own = muon.orthogonalize_in_pytorch(gradient)
    reference.assert_accurate(muon.orthogonalize(gradient), by_svd(gradient), own)


def test_the_script_reports_nearly_orthogonal_updates(capsys):
    muon.main()
    header, ours, _ = capsys.readouterr().out.splitlines()
    assert ("through the torch backend" in header) != GPU
    low, _, high = ours.split()[-3:]
    assert 0.6 < float(low) < float(high) < 1.25
