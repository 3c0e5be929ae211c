"""Settings of the default and separable estimators. docs/method.md has the formulas that they enter."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class ImputationSettings:
    """Settings of stochastic EM under a separable model."""

    error_reduction: float = 0.01
    """There are enough rounds to reduce the error by this factor, if each multiplies it by the missing fraction."""
    round_range: tuple[int, int] = (3, 12)
    """The minimum and maximum number of rounds."""
    solver: tuple[int, float] = (10, 0.03)
    """The conjugate-gradient step limit and tolerance of a round, which starts from the previous round's draw."""
    final_solver: tuple[int, float] = (40, 3e-3)
    """The step limit and tolerance of the last round."""
    cold_start_solver: tuple[int, float] = (150, 1e-4)
    """The step limit and tolerance of a draw outside the rounds."""
    max_factorized_cells: int = 6000
    """A mask of up to this many cells is factorized. A mode that it repeats along counts once."""
    uses_single_precision: bool = False
    block_ratio: int = 1
    """A round draws this many blocks of samples at a time."""
    neighbor_count: int | None = None
    """As for `run_flip_flop_sweep`."""


@dataclass(frozen=True)
class FitSettings:
    """Settings of the default and separable estimators, in the order of the steps that use them."""

    # Precision

    min_single_precision_values: int = 2**17
    """From this many values, passes over the samples use float32. Fewer would not repay compiling its kernels."""

    # Exact linear relations among a mode's labels

    null_eigenvalue_ratio: float = 1e-11
    """A mode's eigenvalue below this fraction of the largest may be null."""
    max_rounding_eigenvalue_ratio: float = 1e-6
    """Up to this fraction, so may an eigenvalue that float32 storage explains."""
    min_eigenvalue_gap: float = 1e4
    """The smallest ratio between the first nonzero eigenvalue and the last null one."""

    # The separable fit

    mode_shrinkage: float = 0.04
    """A mode is shrunk by a / (1 + a), where a is this times its length over its number of fibers."""
    mode_neighbor_count: int = 12
    """In a default fit of several modes, each label depends directly on at most this many others."""
    min_dense_fibers_per_label: int = 20
    """A mode with this many fibers stays dense, so that the bias vanishes as samples are added."""
    initial_fiber_shrinkage: float = 0.3
    """The start of a mode is shrunk by this times its length over its number of complete fibers."""
    initial_pairwise_shrinkage: float = 0.05
    """The shrinkage of a start from pairs of labels, where few fibers are complete."""
    max_unshrunk_ratio: float = 0.5
    """Beyond this length over fiber count, ``method="kronecker"`` shrinks a mode."""
    max_flip_flop_sweeps: int = 200
    preprocessing_rtol: float = 0.1
    """The flip-flop tolerance of the separable fit that measures Mahalanobis distances."""
    term_rtol: float = 0.02
    """The flip-flop tolerance of the fit that the separable, spectral and train terms share."""
    kronecker_rtol: float = 1e-9
    """The flip-flop tolerance of ``method="kronecker"``."""

    # Imputation from the separable fit

    initial_nugget: float = 0.03
    """Gaps are drawn with white noise added, which starts at this fraction of the variance and is then fitted."""
    imputation: ImputationSettings = field(default_factory=ImputationSettings)
    fast_imputation: ImputationSettings = field(
        default_factory=lambda: ImputationSettings(
            error_reduction=0.1,
            round_range=(2, 6),
            solver=(6, 0.03),
            final_solver=(14, 3e-3),
            cold_start_solver=(20, 3e-3),
            max_factorized_cells=2500,
            uses_single_precision=True,
            block_ratio=4,
        )
    )
    """Replaces `imputation` for the default estimator, from `min_single_precision_values`.

    That estimator redraws the gaps, and most of its terms do not depend on masked cells.
    """

    # Conditioning a whole record

    record_neighbor_count: int = 30
    """Each cell is regressed on this many of its predecessors."""
    exact_record_cells: tuple[int, int] = (256, 1024)
    """Up to twice as many cells as samples, clipped to this range, it is regressed on all of them, which is exact."""
    start_nugget: float = 0.01
    """The first factor is that of the separable fit, with its variances raised by this fraction."""
    record_jitter: float = 1e-4
    """The same fraction for the later factors. It bounds the number of conjugate-gradient steps."""
    singular_record_jitter: float = 1e-3
    """Replaces it where a mode lost rank. Its relations would add steps, and are imposed afterwards."""
    max_redraw_rounds: int = 8
    redraw_tolerance: float = 0.75
    """A fit of n samples has enough rounds to reduce the bias of its draws to this over the root of n."""
    fill_rounds: int = 2
    min_constant_count: int = 8
    """A fill takes a cell as constant from this many equal values, or from half of the times."""
    record_mean_tolerance: float = 0.03
    """The error of the conditional means, as a fraction of the conditional standard deviations."""
    record_draw_tolerance: float = 0.1
    """The same for a draw, and for the means that it is added to."""
    variance_draw_count: int = 16
    """The number of draws behind the standard deviations of a fill."""
    fill_block_values: int = 2**23
    """A record that is too large for memory is filled in blocks of about this many values."""
    block_edge_correlation: float = 0.05
    """Each block is extended on both sides, until the autocorrelation has decayed to this."""

    # Downweighting and outliers

    downweighting_quantile: float = 0.995
    """A sample's Mahalanobis distance is scaled down to this quantile of those of Gaussian samples."""
    max_compared_samples: int = 48
    """That quantile's degrees of freedom are estimated from this many samples, or `max_compared_values`."""
    max_compared_values: int = 2**22
    min_outlier_samples: int = 8
    """Fewer samples cannot identify an outlier or an extreme value."""
    extreme_value_fence: float = 20.0
    """A value is extreme beyond this multiple of the 80% quantile of its cell's absolute deviations."""
    extreme_value_quantile: float = 0.8
    screening_z_score: float = 6
    """Only a cell with a value beyond this, or with a quarter of its sum of squares, is examined."""
    outlier_fence: float = 6.0
    """A sample is a candidate outlier if its log distance exceeds the median by this times the upper quartile."""
    min_outlier_ratio: float = 9.0
    """It must also have at least this multiple of the median squared distance."""
    regime_fraction: float = 0.05
    """Candidates are compared with the distance that this fraction of the sample weight exceeds."""
    max_regime_ratio: float = 25.0
    """A candidate above this multiple of that squared distance is isolated, and is an outlier."""
    norm_ratio_margin: float = 2.0
    """A candidate is an outlier if its whitened norm ratio is outside the other samples' range by this factor."""

    # Dependence between samples

    max_gram_samples: int = 1024
    """Up to this many samples, removed regressors are looked for in the null space of their Gram matrix."""
    min_gram_gap: float = 10.0
    """The smallest ratio of consecutive eigenvalues that separates that null space."""
    max_explained_fraction: float = 0.3
    """A climatology is accounted for if the rest of a sample's phase explains more than this of its variance.

    At this value, ignoring it would lower the coverage of a 95% interval to 90%.
    """
    climatology_z_score: float = 3.5
    """Its phase means must also be too small by this many standard errors."""
    max_regression_samples: int = 8192
    """With more samples, a regression removes a negligible fraction of the degrees of freedom."""
    min_series_count: int = 256
    """Regressors are looked for in the series of this many cells."""
    min_hat_skewness: float = 1.001
    """Of a regression's hat matrix. That of the mean alone has 1."""
    spectrum_clipping_quantile: float = 0.8
    min_phase_ratio: float = 1e-3
    """Below this relative variance of the phase means, the longest period is preferred to its divisors."""
    min_pair_correlation: float = 0.75
    """Between the 1/2 of differences and the 1 of anomalies, for phases of two samples."""
    duplicate_z_score: float = 5.0
    """Two samples are near-duplicates if their correlation is this many standard errors above zero."""
    min_duplicate_correlation: float = 0.2
    """Samples are held out together only if their whitened correlation exceeds this."""
    max_duplicate_threshold: float = 0.99
    max_duplicate_features: int = 2048
    """The correlations are computed from at most this many whitened values."""
    duplicate_probe_count: int = 64
    """Their standard error is estimated from this many samples."""
    max_duplicate_links: int = 8
    max_group_fraction: float = 0.25
    """No such group grows beyond this fraction of the samples."""

    # Terms

    cell_power: float = 0.25
    """0 scales the cells by a product of one scale per label, and 1 by each cell's own standard deviation."""
    max_components: int = 16
    min_samples_per_component: int = 6
    min_cells_per_component: int = 10
    component_significance: float = 3.0
    """A component counts if the separable fit misses its pattern by this multiple of the squared sampling error."""
    dependence_sample_count: int = 400
    """The samples' dependence, which that error includes, is estimated from this many."""
    min_relative_pattern_error: float = 0.5
    """The error must also exceed this fraction of the pattern's norm. Many samples make any error significant."""
    taper_widths: tuple[tuple[str, float], ...] = (("narrow", 0.1), ("medium", 0.3), ("wide", 0.62))
    """Each taper's name and mean entry along one axis of a grid."""
    max_narrow_taper_labels: int = 8
    """On a long axis, the narrow taper spans at most this many labels."""
    min_tapered_labels: int = 7
    """A shorter mode is not tapered."""
    max_axis_labels: int = 500
    """A longer mode is tapered as a surface, not as an axis."""
    taper_cutoff: float = 4.0
    """The heat kernel's eigenvalues are cut off near ``exp(-taper_cutoff)``."""
    taper_cutoff_power: int = 6
    """A sharper cutoff would make the root less sparse."""
    max_dense_taper_rank: int = 20
    """A root of higher rank is made sparse. A lower rank has no more entries in a row than a sparse root's panels."""
    max_center_taper: float = 0.8
    """A sparse root has a column for each of a set of labels, between which the taper is below this."""
    min_taper_root_entry: float = 0.001
    """The root's entries are shrunk toward zero by this, which makes it sparse."""
    train_tolerance: float = 0.05
    """Algorithm 1 stops once an iteration changes the train by less than this multiple of its sampling error."""
    root_tolerance: float = 0.05
    """The train's square root is solved to this multiple of that error."""
    min_augmentation_norm: float = 0.2
    """The root gains an outer factor for each part of its square above this multiple of that error."""
    max_root_steps: int = 6
    max_root_flops: float = 1e12
    """Given ranks are refused if one product in that solve would cost more."""
    max_term_variance_ratio: float = 1.5
    """Each structured term's variances are clipped to within this factor of the empirical term's."""

    # Cross-validation

    fold_count: int = 5
    min_training_samples: int = 3
    max_all_folds_values: int = 2**14
    """Below this many values, every fold is held out in turn; from here, two are."""
    min_single_fold_values: int = 2**21
    """From this many values, one is."""
    max_search_rank: int = 12
    max_search_flops: float = 2e10
    """The searched ranks are lowered until one pass over a fold costs at most this."""
    min_search_rank: int = 4
    """They are never lowered below this."""
    search_iterations: int = 2
    search_tolerance: float = 0.3
    """`train_tolerance`, for the folds."""
    rank_gain_z_score: float = 2.0
    """Higher ranks must gain this many standard errors. One would not allow for their being the best of many."""
    box_cells: int = 400
    """The held-out likelihood is that of boxes of at most this many cells."""
    max_boxes_per_fold: int = 4
    max_boxes: int = 10
    max_box_values: int = 2**17
    """The maximum number of held-out values in a box."""
    max_box_gap_cost: float = 0.5
    """Held-out samples are added to a box until their gaps cost this many factorizations of a full box."""
    min_box_samples: int = 8
    """That limit leaves at least this many samples."""
    max_test_variance_ratio: float = 45.0
    """A cell is not scored if its held-out variance exceeds its training variance by this factor."""

    # Weights

    default_weights: tuple[tuple[str, float], ...] = (("separable", 0.5), ("diagonal", 0.5))
    """The weights when there are too few samples to hold any out."""
    min_separable_weight: float = 1e-6
    """Keeps the sum positive definite, unless the spectral term does."""
    variance_ratio_range: tuple[float, float] = (0.95, 1.05)
    """The weights keep the mean ratio of the estimate's variances to the sample's in this range."""
    max_newton_steps: int = 15
    deviance_tolerance: float = 1.5e-3
    """Newton's method stops when a step would lower the deviance per value by less than this."""
    max_deviance_loss: float = 0.1
    """The separable fit is selected if the weighted terms' deviance per value exceeds its own by more than this."""
    min_term_gain: float = 5e-4
    """A term that lowers the deviance per value by less is dropped."""

    # The final variances

    max_index_count: int = 8
    """The estimate gives this many large-scale indices the covariance that they have in the samples."""
    min_samples_per_index: int = 3
    ungraphed_roughness_step: float = 0.03
    """The roughness of the i-th pattern of a mode without a graph is i times this."""
    roughness_rtol: float = 0.01
    """Patterns whose roughness differs by less than this fraction are equally smooth."""

    variance_tail: float = 0.005
    """Each cell's variance is clipped to the chi-squared interval with this probability in each tail."""
    min_interval_dof: float = 44.0
    """Dependence does not lower its degrees of freedom below this, so it stays within a factor of 1.9."""

    def get_default_imputation(self, value_count: int) -> ImputationSettings:
        """The default estimator's imputation settings for samples of this many values."""
        settings = self.fast_imputation if value_count >= self.min_single_precision_values else self.imputation
        return replace(settings, neighbor_count=self.mode_neighbor_count)
