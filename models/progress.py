"""Progress bars, which show only while a command prints its messages."""

import logging
import sys
from typing import Any

from tqdm import tqdm

# The parent of every logger in this package.
package_log = logging.getLogger(__package__)


def progress_bar(**options: Any) -> tqdm:
    """A bar on standard error that redraws rarely when that is a log file."""
    interval = 0.25 if sys.stderr.isatty() else 10
    silent = not package_log.isEnabledFor(logging.INFO)
    return tqdm(mininterval=interval, maxinterval=30, dynamic_ncols=True, disable=silent, **options)
