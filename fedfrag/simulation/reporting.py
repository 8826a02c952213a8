"""The static pages that `simulate` and `compare` leave behind."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedfrag.data.images import Images
from fedfrag.files import replacing, write_text
from fedfrag.pool.duels import Array
from fedfrag.pool.metrics import evaluation
from fedfrag.pool.store import Snapshot, Store
from fedfrag.reports import pages, pictures, tables
from fedfrag.reports.comparison import Comparison
from fedfrag.reports.overview import MEAN_IMAGE, REPORTS, Overview, SiteRow, site_rows
from fedfrag.simulation.scenario import Scenario
from fedfrag.study import FEWEST_IMAGES

REPORT = "report.html"


def simulation(result: object, rule: str, store: Store, pool: Snapshot, test: Images, probabilities: Array) -> None:
    folder, study = store.folder / REPORTS, store.study
    if len(test) >= FEWEST_IMAGES:  # a report gets passed around, so it shows no single image
        with replacing(folder / MEAN_IMAGE) as partial:
            partial.write_bytes(pictures.png(test.pixels.mean(axis=0).round().astype(np.uint8)))
    fits = pool.calibrations.get(rule)
    tested = evaluation(fits.whole(probabilities) if fits else probabilities, test.labels, study.classes, rule)
    overview = Overview.of(store, pool.version, site_rows(store, pool.version))
    page = pages.render("simulation", result=result, pool=overview, tested=replace(tested, calibrated=bool(fits)))
    write_text(folder / REPORT, page)


def comparison(result: Comparison, scenario: Scenario, title: str, plot: Path) -> None:
    sites = [SiteRow(site, None, "joined", False, tuple(own)) for site, own in enumerate(scenario.class_counts())]
    values = {"rows": tables.rows(result.methods), "plot": pictures.png_address(plot.read_bytes()), "sites": sites}
    write_text(plot.parent / REPORT, pages.render("comparison", result=result, title=title, **values))
