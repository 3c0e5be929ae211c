"""`Model.sampling_error`, against the true error."""

import numpy as np
import pytest
from examples import make_local_fields
from reference import compute_relative_error

import ttcov_nb as tt


@pytest.mark.slow
@pytest.mark.parametrize("method", ["hardtth", "regularized"])
@pytest.mark.parametrize("sample_count", [500, 3000])
def test_sampling_error_is_within_25_percent_of_true_error(method, sample_count, request):
    if (method, sample_count) == ("regularized", 3000):
        request.applymarker(
            pytest.mark.xfail(strict=True, reason="resampling omits bias: it gives 0.019 of an error of 0.047")
        )
    X, truth = tt.simulate.tensor_train(3000, (5, 6, 7), (2, 3), seed=0)
    model = tt.fit(X[:sample_count], (2, 3), method)
    expected = compute_relative_error(model.to_dense(), truth.to_dense())
    assert model.sampling_error(X[:sample_count]) == pytest.approx(expected, rel=0.25)


def test_sampling_error_does_not_split_groups():
    noise = 0.1 * np.random.default_rng(0).normal(size=(80, 2, 10, 12))
    repeated = np.tile(make_local_fields(500)[:8], (10, 1, 1, 1)) + noise
    grouped = tt.fit(repeated, 2, "hardtth", groups=np.arange(80) % 8)
    ungrouped = tt.fit(repeated, 2, "hardtth")
    assert grouped.sampling_error(repeated) > 1.5 * ungrouped.sampling_error(repeated)
    with pytest.raises(ValueError, match="for 80 samples"):
        grouped.sampling_error(repeated[:40])


def test_loaded_model_needs_its_groups_again(tmp_path):
    X = make_local_fields(40, (2, 4, 5))
    groups = np.arange(40) % 8
    model = tt.fit(X, groups=groups)
    model.save(tmp_path / "model.nc")
    loaded = tt.load(tmp_path / "model.nc")
    with pytest.raises(ValueError, match="groups="):
        loaded.sampling_error(X)
    assert loaded.sampling_error(X, groups=groups) == pytest.approx(model.sampling_error(X))
