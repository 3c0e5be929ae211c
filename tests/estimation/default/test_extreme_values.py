"""A single extreme value is treated as a gap, except in its own cell's variance."""

import numpy as np
import pytest
from examples import DIMS, make_data_array, make_local_fields
from reference import compute_relative_error

import ttcov_nb as tt

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("value", [-999.0, 1e4, 1e50])
def test_extreme_value_affects_only_its_cell(value):
    clean = make_local_fields(500)[:40]
    samples = clean.copy()
    samples[15, 1, 2, 3] = value
    cell = np.ravel_multi_index((1, 2, 3), clean.shape[1:])
    model = make_data_array(samples).ttcov.fit(DIMS)
    dense = model.to_dense().values.reshape(240, 240)
    is_other_cell = np.arange(240) != cell
    assert compute_relative_error(dense[is_other_cell], tt.fit(clean).to_dense()[is_other_cell]) < 0.05
    assert dense[cell, cell] == pytest.approx(samples[:, 1, 2, 3].var(ddof=1), rel=0.01)
    assert "sample 15 at variable='u', lat=14.7, lon=-17.4" in model.diagnostics.warnings[0]
    assert not len(model.diagnostics.outliers)
