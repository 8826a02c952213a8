"""The split that a data set's own column of sites makes."""

import numpy as np

from fedfrag.data.images import Dataset, Indexes, number_classes
from fedfrag.data.tables import SITE_COLUMNS, column_among, squeezed
from fedfrag.errors import FedfragError, listing


def site_column(dataset: Dataset, given: str = "") -> str:
    """Or "" where it has none."""
    return column_among(dataset.columns, [squeezed(given)] if given else SITE_COLUMNS)


def rows_by_site(dataset: Dataset, given: str, rows: Indexes) -> dict[str, Indexes]:
    """Of the training `rows`, by the sites' names in order. Letter case makes no new site."""
    if not (column := site_column(dataset, given)):
        known = f"Its columns are: {listing(dataset.columns)}." if dataset.columns else "That takes a table or .npz."
        raise FedfragError(
            f'{dataset.name} has no column "{given or "site"}" to split by (--split site:COLUMN). {known}'
        )
    cells = np.array(dataset.columns[column])[rows]
    if empty := int((np.char.strip(cells) == "").sum()):
        raise FedfragError(f'In {dataset.name}, "{column}" is empty or NA for {empty:,} training images. Fill it in.')
    names, places = number_classes(cells)
    return {name: rows[places == place] for place, name in enumerate(names)}
