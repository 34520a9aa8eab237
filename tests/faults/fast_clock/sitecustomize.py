"""On PYTHONPATH, puts Flower's clock ahead by the seconds in the file that CLOCK_AHEAD names."""

import datetime
import os
import types
from pathlib import Path

try:
    from flwr.supercore import date
except ImportError:
    from flwr.common import date


class FastClock(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        ahead = float(Path(os.environ["CLOCK_AHEAD"]).read_text() or 0)
        return datetime.datetime.now(tz) + datetime.timedelta(seconds=ahead)


date.datetime = types.SimpleNamespace(**vars(datetime) | {"datetime": FastClock})
