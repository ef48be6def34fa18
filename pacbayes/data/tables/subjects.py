"""Finding the column that names subjects with several rows each. It shapes no input."""

import re
from collections.abc import Sequence

import numpy as np

from pacbayes.certificate.split import number_groups
from pacbayes.data.tables.cells import clean, is_missing, name_key
from pacbayes.data.tables.table import Table
from pacbayes.data.tables.values import Values
from pacbayes.support.errors import PACBayesError, listing

_SUBJECT = (
    "(subj(ect)?|patient|participant|person|individual|respondent|speaker|writer|author|student"
    "|employee|cust(omer)?|client|user|member|account|household|donor|player|driver|doctor|animal"
    "|device|machine)"
)
_PLAIN_NAME = re.compile(rf"{_SUBJECT}\W*(#|id|no|nr|nbr|num|number|code|key)\W*|(uu|p)?id|mrn|ssn")
_LIKELY_NAME = re.compile(rf"{_SUBJECT}\W*(name)?|(full)?name")
_ID_NAME = re.compile(r"[\W_](?i:id)$|[a-z]I[dD]$")
_CATEGORY_NAME = re.compile(
    "categ|class|type|kind|model|product|item|sku|brand|zip|post|city|country|region|diag|icd"
)
# An e-mail address, a UUID or a hash, a telephone number.
_ADDRESS = re.compile(
    r"\S+@\S+\.\w+|\{?(-?[\da-f]{4}){6,}\}?|\+\d[\d ()-]{8,}|\(?\d{3}\)?[ -]\d{3}-\d{4}", re.I
)
_CODE = re.compile(r"(?!(19|20)\d\d)(?=.*[a-z])(?=.*\d{3}|.{6})(?=.*\d)[a-z\d_-]+", re.I)
_SAMPLE = 50_000


def names_subjects(values: Values, at: int) -> bool:
    """Whether the column's name or values are plainly those of subjects, and some repeat."""
    name, column = clean(values.table.names[at]), values.table.columns[at]
    key, count, rows = name_key(name), len(column.values), len(column)
    if not 3 <= count < rows or not values.may_name(at):
        return False
    head = values.head.columns[at].texts() if values.kinds[at] == "text" else ()
    cells = [cell for cell in map(clean, head) if not is_missing(cell)]

    def mostly(pattern: re.Pattern[str]) -> bool:
        return sum(map(bool, map(pattern.fullmatch, cells))) > 0.9 * len(cells)

    counts = np.bincount(column.codes)
    found = bool(_PLAIN_NAME.fullmatch(key)) or (count >= 10 and mostly(_ADDRESS))
    if not found and 10 <= count <= 0.9 * rows and not _CATEGORY_NAME.search(key):
        # "household" may also be a size, with one common value, and "subject" a line of text.
        spread = count > 100 or counts.max() < rows / 5
        wordy = sum(cell.count(" ") > 2 for cell in cells) > len(cells) / 2
        found = bool(
            (_LIKELY_NAME.fullmatch(key) and spread and not wordy)
            or (_ID_NAME.search(name) and count > 100)
            or (count >= 20 and len(set(map(len, cells))) == 1 and mostly(_CODE))
        )
    if not found:
        return False
    # If one value alone repeats, it stands for "unknown".
    repeated = column.take(counts[column.codes] > 1).counts()
    return sum(not is_missing(value) for value in repeated) > 1


def find_subjects(values: Values, named: Sequence[int], others: Sequence[int]) -> int | None:
    """The column to group by: one that ``names_subjects`` has found, or else one of ``others``."""
    table = values.table
    if not named:
        head = table.take(slice(_SAMPLE))
        blocks = (at for at in others if values.may_name(at) and _blocks_share_a_trait(head, at))
        return next(blocks, None)
    # An address and a number for the same subjects leave nothing to ask.
    if len({number_groups(table.columns[at].codes).tobytes() for at in named}) > 1:
        raise PACBayesError(
            f"The columns {listing([table.names[at] for at in named])} of {table.source} could "
            "each name subjects with several rows. Set data.group to the one whose new values the "
            "claim is to cover, or to false if the rows are independent."
        )
    return named[0]


def _blocks_share_a_trait(table: Table, at: int) -> bool:
    """Whether the rows come in blocks, each with its own age or the like in another column.

    A file sorted by an ordinary category has blocks too. But what such a category fixes is another
    name for it, or a coarse class of it, or is sorted along with it.
    """
    codes, count = table.columns[at].codes, len(table.columns[at].values)
    starts = codes[1:] != codes[:-1]
    if not 20 <= count <= 0.9 * len(codes) or starts.sum() >= count:
        return False
    changes = ((len(c.values), c.codes[1:] != c.codes[:-1]) for c in table.columns)
    return any(
        10 <= values < count and values <= change.sum() and not (change & ~starts).any()
        for values, change in changes
    )
