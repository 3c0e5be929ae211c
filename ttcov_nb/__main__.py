"""``python -m ttcov_nb``: run the paper's experiment, or fit or fill a netCDF file."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import xarray as xr

from . import Model, fit, simulate
from .estimation.options import METHODS
from .io.netcdf import check_output_path, replace_atomically
from .runtime.memory import fits_in_memory

_DATA_OPTIONS = ("sample_dim", "variables", "groups", "sample_weight", "classes")
_EXPERIMENT_SAMPLE_COUNT = 2000


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m ttcov_nb",
        description="Fill the gaps of a netCDF file, or fit its covariance. With no file, run the paper's experiment.",
    )
    parser.add_argument("file", nargs="?", type=Path, help="a netCDF file")
    parser.add_argument("--dims", nargs="+", metavar="DIM", help="the one to three modes; join stacked dims with +")
    parser.add_argument("--sample-dim", nargs="+", metavar="DIM", help="required if more than one dim remains")
    parser.add_argument("--variables", nargs="+", metavar="NAME", help="which variables to fit")
    parser.add_argument("--groups", metavar="COORD", help="hold out samples by this coordinate")
    parser.add_argument("--sample-weight", metavar="COORD", help="weight samples by this coordinate")
    parser.add_argument("--classes", metavar="COORD", help="remove the mean of each label of this coordinate")
    parser.add_argument("--ranks", nargs=2, type=int, metavar=("J", "K"), help="by default chosen on held-out samples")
    parser.add_argument("--method", choices=METHODS, default="regularized")
    parser.add_argument("--n-iter", type=int, default=10)
    parser.add_argument("--fill", action="store_true", help="fill the gaps in space and time; needs -o")
    parser.add_argument("--transform", choices=("log", "sqrt"), help="with --fill: fill in this space")
    parser.add_argument("--validate", action="store_true", help="with --fill: print its errors at hidden values")
    parser.add_argument("-o", "--output", metavar="FILE.nc", help="save the model, or the filled record, to this file")
    return parser


def _run_experiment(fit_options: dict[str, Any]) -> Model:
    """Print the errors of three estimates on the model of the paper's Section 3."""
    samples, truth = simulate.tensor_train(_EXPERIMENT_SAMPLE_COUNT, seed=0)
    rows = samples.reshape(len(samples), -1)
    true_covariance = truth.to_dense()
    model = fit(samples, center=False, **fit_options)
    estimates = {
        "sample covariance": rows.T @ rows / len(rows),
        "hardtth, true ranks": fit(samples, truth.ranks, "hardtth", center=False).to_dense(),
        f"{fit_options['method']}, ranks {model.ranks}": model.to_dense(),
    }
    print(f"The paper's model: {len(rows)} samples of 10 x 10 x 10, ranks {truth.ranks}. Relative Frobenius error:")
    for name, estimate in estimates.items():
        relative_error = np.linalg.norm(estimate - true_covariance) / np.linalg.norm(true_covariance)
        print(f"  {name:<28} {relative_error:.3f}")
    return model


def _check_not_truncated(path: Path) -> None:
    """The netCDF library reads the missing end of a netCDF-3 file as zeros, but refuses to from memory."""
    with path.open("rb") as file:
        if file.read(3) != b"CDF":
            return
    try:
        with netCDF4.Dataset("input", memory=np.memmap(path, mode="r")) as dataset:
            dataset.set_auto_maskandscale(False)
            for variable in dataset.variables.values():
                variable[(slice(-1, None),) * variable.ndim]
    except (OSError, RuntimeError) as error:
        raise ValueError(f"{path} is truncated: it ends before its last record. Copy or download it again") from error


def _open_dataset(path: Path) -> xr.Dataset:
    """Open a local netCDF file, with its times undecoded."""
    resolved_path = path.resolve(strict=True)
    _check_not_truncated(resolved_path)
    try:
        return xr.open_dataset(resolved_path, engine="netcdf4", decode_times=False)
    except OSError as error:
        raise ValueError(
            f"cannot read {path} as netCDF ({error.strerror}). For a CSV file with one row per sample and one column "
            f"per station, use Python: pass pandas.read_csv({str(path)!r}, index_col=0) to ttcov_nb.fit or "
            "ttcov_nb.fill. Convert a long table first, with table.pivot(index=SAMPLE, columns=STATION, values=VALUE)"
        ) from error


def _decode_times(dataset: xr.Dataset) -> xr.Dataset:
    """Decode the dates if possible. Units such as "months since" may stay numeric."""
    try:
        return xr.decode_cf(dataset, mask_and_scale=False)
    except ValueError:
        return dataset


def _parse_modes(words: Sequence[str], dataset: xr.Dataset) -> list[tuple[str, ...]]:
    if len(words) not in (1, 2, 3) or ("," in words[0] and words[0] not in dataset.dims):
        raise ValueError(
            "name one to three modes with --dims, with spaces between them and + between stacked dims. "
            f"The file's dims are {dict(dataset.sizes)}"
        )
    return [tuple(word.split("+")) for word in words]


@contextmanager
def _read_file(arguments: argparse.Namespace) -> Iterator[tuple[xr.Dataset, list[tuple[str, ...]]]]:
    """Yield the file's dataset, which is lazy if it exceeds the memory, and the modes."""
    with _open_dataset(arguments.file) as undecoded:
        dataset = _decode_times(undecoded)
        modes = _parse_modes(arguments.dims or (), dataset)
        if not fits_in_memory(dataset.nbytes) and find_spec("dask"):
            dataset = dataset.chunk("auto")
        yield dataset, modes


def _fit_file(arguments: argparse.Namespace, fit_options: dict[str, Any]) -> Model:
    data_options = {name: getattr(arguments, name) for name in _DATA_OPTIONS}
    with _read_file(arguments) as (dataset, modes):
        model = dataset.ttcov.fit(modes, **data_options, **fit_options)
    print(model)
    return model


def _fill_file(arguments: argparse.Namespace) -> None:
    with _read_file(arguments) as (dataset, modes):
        result = dataset.ttcov.fill(
            modes, arguments.sample_dim, variables=arguments.variables, transform=arguments.transform
        )
        with replace_atomically(check_output_path(arguments.output)) as path:
            result.to_dataset().to_netcdf(path)
        print(result)
        if arguments.validate:
            print(result.validate().to_string())


def _check_output(output: str, input_path: Path | None) -> None:
    target = check_output_path(output)
    if input_path is not None and target.exists() and target.samefile(input_path):
        raise ValueError(f"the output {output} is the input file. Choose another name")


def _check_arguments(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    if arguments.file is None and any(getattr(arguments, name) for name in ("dims", "fill", *_DATA_OPTIONS)):
        parser.error("name the file first: python -m ttcov_nb FILE --dims ...")
    if (arguments.transform or arguments.validate) and not arguments.fill:
        parser.error("--transform and --validate need --fill")
    if arguments.fill and not arguments.output:
        parser.error("--fill needs -o FILE.nc, for the filled record")
    for name in ("groups", "sample_weight", "classes", "ranks", "method", "n_iter") if arguments.fill else ():
        if getattr(arguments, name) != parser.get_default(name):
            parser.error(f"--{name.replace('_', '-')} is an option of a fit, and --fill does not take it")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = _build_parser()
    arguments = parser.parse_args(argv)
    _check_arguments(parser, arguments)
    fit_options = {"ranks": arguments.ranks or "auto", "method": arguments.method, "n_iter": arguments.n_iter}
    try:
        if arguments.output:
            _check_output(arguments.output, arguments.file)
        if arguments.fill:
            _fill_file(arguments)
        else:
            model = _run_experiment(fit_options) if arguments.file is None else _fit_file(arguments, fit_options)
            if arguments.output:
                model.save(arguments.output)
    except (ValueError, TypeError, OSError, MemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    if arguments.output:
        print(f"Saved to {arguments.output}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
