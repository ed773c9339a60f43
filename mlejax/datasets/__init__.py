"""Small public-domain data sets, each a dict of NumPy arrays. The copies are those that statsmodels distributes."""

import gzip
from importlib import resources

import numpy as np
from numpy.typing import NDArray

__all__ = ["rand_health", "strikes"]


def _read_columns(name: str) -> dict[str, NDArray[np.int64 | np.float64]]:
    """Read the packaged file `name`.csv.gz; a column with no fractional value gets an integer type."""
    header, *rows = gzip.decompress((resources.files(__name__) / f"{name}.csv.gz").read_bytes()).decode().splitlines()
    columns = np.loadtxt(rows, delimiter=",").T
    return {
        key: column.astype(np.int64 if np.all(column % 1 == 0) else float)
        for key, column in zip(header.split(","), columns, strict=True)
    }


def rand_health() -> dict[str, NDArray[np.int64 | np.float64]]:
    """Load the visits to a doctor in the RAND Health Insurance Experiment: 20,190 rows of overdispersed counts.

    Collected by the RAND Corporation, and in the public domain. This is a subset of the data in Cameron and Trivedi,
    *Microeconometrics: Methods and Applications* (2005), and differs slightly from what they report.

    | column | meaning |
    |---|---|
    | `mdvis` | outpatient visits to a doctor |
    | `lncoins` | log(coinsurance + 1), with coinsurance from 0 to 100 |
    | `idp` | 1 for an individual deductible plan |
    | `lpi` | log(max(1, annual participation incentive payment)) |
    | `fmde` | 0 if `idp` is 1, else log(max(1, maximum expenditure / (0.01 coinsurance))) |
    | `physlm` | 1 for a physical limitation |
    | `disea` | the number of chronic diseases |
    | `hlthg`, `hlthf`, `hlthp` | 1 if self-rated health is good, fair or poor; the base is excellent |

    Returns:
        A dict of new arrays, by column name.
    """
    return _read_columns("rand_health")


def strikes() -> dict[str, NDArray[np.int64 | np.float64]]:
    """Load the durations of 62 strikes in US manufacturing.

    Published by the Bureau of Labor Statistics, and in the public domain. These are the June strikes of Kennan, "The
    duration of contract strikes in US manufacturing", *Journal of Econometrics* 28 (1985).

    | column | meaning |
    |---|---|
    | `duration` | the length of the strike in days |
    | `iprod` | unanticipated industrial production |

    Returns:
        A dict of new arrays, by column name.
    """
    return _read_columns("strikes")
