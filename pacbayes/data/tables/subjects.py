"""Noticing a column that names subjects with several rows each. It shapes no input."""

import re
from collections.abc import Iterable

from pacbayes.certificate.record import Caveat
from pacbayes.data.tables.cells import clean, is_missing
from pacbayes.data.tables.table import Table

_SUBJECT_NAME = re.compile(
    r"(subj(ect)?|patient|participant|person|individual|respondent|speaker|student|employee"
    r"|customer|client|user|member|account|animal|device|machine)[\W_]*(id|no|nr|number|code|name)?"
    r"\W*|(uu|p)?id",
    re.IGNORECASE,
)
_ID_NAME = re.compile(r"[\W_](?i:id)$|[a-z]I[dD]$")
_SAMPLE = 50_000


def repeated_subjects(table: Table, columns: Iterable[int]) -> list[Caveat]:
    """A caveat for the first of ``columns`` whose values seem to be subjects, and repeat."""
    head = table.take(slice(_SAMPLE))
    for at in columns:
        name, column = clean(table.names[at]), table.columns[at]
        if not 10 <= len(column.values) <= 0.9 * len(column):
            continue
        many = _ID_NAME.search(name) and len(column.values) > 100
        if _SUBJECT_NAME.fullmatch(name) or many or _blocks_share_a_trait(head, at):
            named = column.take(~column.map(is_missing))
            if len(named.values) <= 0.9 * len(named):
                text = (
                    f"Column {table.names[at]!r} seems to name {len(named.values):,} subjects in "
                    f"{len(named):,} rows. Rows of one subject are not independent, so the error "
                    "on a new subject may be far above the bound. To certify that error, set "
                    "data.group to this column."
                )
                return [Caveat(kind="repeated_subjects", text=text)]
    return []


def _blocks_share_a_trait(table: Table, at: int) -> bool:
    """Whether the rows come in blocks, each with its own age or the like in another column.

    A file sorted by an ordinary category has blocks too. But what such a category fixes is another
    name for it, or a coarse class of it, or is sorted along with it.
    """
    codes, count = table.columns[at].codes, len(table.columns[at].values)
    starts = codes[1:] != codes[:-1]
    if count < 20 or starts.sum() >= count:
        return False
    changes = ((len(c.values), c.codes[1:] != c.codes[:-1]) for c in table.columns)
    return any(
        10 <= values < count and values <= change.sum() and not (change & ~starts).any()
        for values, change in changes
    )
