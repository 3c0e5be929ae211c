"""Settings of the warnings and checks. They change no estimate."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AdviceSettings:
    """Settings of the warnings and checks. They change no estimate."""

    min_examined_samples: int = 24
    """Fewer samples are not examined for a trend, a cycle or circularity."""
    max_cycle_fraction: float = 0.5
    """A trend or a cycle with more of the variance is reported."""
    min_cycle_count: float = 1.5
    max_impropriety: float = 0.3
    """The largest ``|E x^2| / E |x|^2`` of complex samples that counts as circular."""
    max_refit_count_ratio: float = 3
    max_held_out_distance: float = 1.3
    """Drift is reported only above this squared distance per cell, at which 95% intervals cover 91%."""
    drift_false_alarm_rate: float = 0.01
    checked_gap_fraction: float = 0.3
    """The fraction of the grid that the check of large gaps hides."""
    max_checked_values: int = 2**16
    """That check imputes about this many values in each fold."""
    halving_run_count: int = 10
    """`sampling_error` halves this many runs of samples, so that autocorrelation stays inside them."""
