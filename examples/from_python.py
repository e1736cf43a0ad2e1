"""Compares the strategy in strategy.py with two of Lowtide's, from Python: python examples/from_python.py"""

from pathlib import Path

import lowtide

mine = f"{Path(__file__).with_name('strategy.py')}:CleanAndRested"
comparison = lowtide.compare(vary={"selection.strategy": ["random", "ca-fcs", mine]}, seeds=2, train=False)
for cell in comparison.cells:
    summary = comparison.result(cell).summary
    name, busiest = cell.settings["selection.strategy"].rpartition(":")[2], max(summary.selections.values())
    print(f"{name}, seed {cell.seed}: {summary.grams['training']:.4f} g, at most {busiest} trainings a device")
