"""`python FOLDER PROGRAM ARGUMENTS...` runs one of flwr's programs behind the runner."""

import importlib
import importlib.util
import sys
from pathlib import Path

# The app's environment may have the `umbel` package of another release.
PACKAGE = "_umbel_runner"

if __name__ == "__main__":
    folder = Path(__file__).parent
    # The app sees the path and the arguments that it would have without the runner.
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)

    spec = importlib.util.spec_from_file_location(PACKAGE, folder / "__init__.py")
    assert spec is not None
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    importlib.import_module(f"{PACKAGE}.launch").main(folder.parent)
