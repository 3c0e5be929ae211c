"""From decoded samples to a model. Arrays, the accessor and the explorer all fit through this."""

from contextlib import nullcontext
from typing import Any

from .config import DEFAULT_CONFIG, Config
from .data.samples import Samples
from .diagnostics.fit_warnings import warn_of_exclusions
from .estimation.estimate import Cache
from .estimation.metadata import create_metadata
from .estimation.methods import estimate_covariance
from .estimation.options import FitRequest, Options, Penalty, RankSpec
from .labeled.array_layout import Layout
from .model import Model
from .runtime.blas import limit_blas_threads
from .runtime.progress import show_progress
from .runtime.threads import disable_thread_pool

# Up to both of these sizes, threads would only contend for the GIL.
_MAX_SERIAL_CELLS = 150
_MAX_SERIAL_SAMPLES = 400


class Fitter:
    """Validated samples (n, p, q, r) with their layout, which can be fitted with any options."""

    def __init__(
        self,
        samples: Any,
        layout: Layout,
        center: bool = True,
        robust: bool = True,
        groups: Any = None,
        sample_weight: Any = None,
        classes: Any = None,
        config: Config = DEFAULT_CONFIG,
    ) -> None:
        if len(samples) < 2 or 0 in layout.shape:
            raise ValueError(
                f"a covariance needs at least 2 samples and a cell; got {len(samples)} of shape "
                f"{layout.feature_shape}. Check that the sample axis is the right one"
            )
        self._samples = Samples.from_array(samples, config=config)
        self._metadata = create_metadata(len(samples), bool(center), groups, sample_weight, classes)
        self._layout = layout
        self._robust = bool(robust)
        self._config = config

    def fit(
        self,
        ranks: RankSpec = "auto",
        method: str = "regularized",
        n_iter: int = 10,
        penalty: Penalty = None,
        progress: bool = True,
        cache: Cache = None,
    ) -> Model:
        """Fit a model. A ``cache`` keeps the steps that do not depend on these options, for later calls."""
        options = Options.from_arguments(self._layout.shape, method, ranks, n_iter, penalty)
        request = FitRequest(self._samples, self._metadata, options, self._robust, self._layout.format_cell)
        is_serial = self._samples.cell_count <= _MAX_SERIAL_CELLS and len(self._samples) <= _MAX_SERIAL_SAMPLES
        thread_context = disable_thread_pool() if is_serial else nullcontext()
        with limit_blas_threads(), show_progress(progress), thread_context:
            estimate = estimate_covariance(request, self._config, cache)
        warn_of_exclusions(estimate.report.exclusions)
        return Model(estimate, self._layout, self._config)
