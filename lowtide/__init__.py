"""Lowtide: a federated-learning testbed for real devices that accounts for every gram of carbon.

    result = lowtide.replay(settings={"selection.strategy": "oort"})
    print(result.summary.final_accuracy, result.summary.grams["total"])

`__init__.pyi` lists the public names. Each is imported on first use, so that the command line starts at once.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
