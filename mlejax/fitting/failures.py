"""The one warning that a batch with failed members gives."""

from collections.abc import Iterable

from mlejax.core.errors import warn_user
from mlejax.core.solution import TerminationReason
from mlejax.records.batch_record import BatchRecord


def warn_on_failures(fits: BatchRecord, member_noun: str, notes: Iterable[str] = ()) -> BatchRecord:
    """Return `fits`, after one warning that counts the members without a regular maximum and adds one of `notes`."""
    is_irregular = fits.estimates.solution.reason != TerminationReason.MAXIMUM
    texts = sorted(notes)[:1]
    if is_irregular.any():
        fits = fits.fetch_to_host()
        first, heading = int(is_irregular.argmax()), f"Not all {member_noun} have regular maxima"
        if (has_failed := ~fits.succeeded).any():
            first = int(has_failed.argmax())
            heading = f"{has_failed.sum():,} of {len(fits):,} {member_noun} failed, and their results are NaN"
        texts.insert(
            0, f"{heading} ({fits.format_status_counts()}). See `.status`. Number {first}: {fits[first].message}"
        )
    if texts:
        warn_user(" ".join(texts))
    return fits
