"""`python FOLDER ROLE` calls `main` in the module ROLE with FOLDER's parent."""

import gc
import importlib
import importlib.util
import sys
from pathlib import Path

# The app's environment may have the `umbel` package of another release.
PACKAGE = "_umbel_runner"

if __name__ == "__main__":
    folder, role = Path(__file__).parent, sys.argv.pop(1)
    # The app must not find the runner's modules in the place of its own.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder.resolve()]

    spec = importlib.util.spec_from_file_location(PACKAGE, folder / "__init__.py")
    assert spec is not None
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    # The collector takes a fifth of the time that importing flwr does, and finds little to free.
    gc.disable()
    module = importlib.import_module(f"{PACKAGE}.{role}")
    gc.freeze()
    gc.enable()
    module.main(folder.parent)
