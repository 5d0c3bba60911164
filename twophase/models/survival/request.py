"""The profiles and times that a survival fit is asked about."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from twophase._numerics.arrays import Bools, Floats, Ints
from twophase.models.profiles import Profiles


@dataclass(frozen=True)
class RiskRequest:
    """Complete profiles by times. The flat arrays have a profile's times next to each other."""

    profiles: Profiles
    times: Floats
    start: Floats
    stop: Floats
    strata: Ints | None
    withheld: Bools

    def tidy(self, **columns: Floats) -> pd.DataFrame:
        """Return a row per profile and time, indexed by the profiles' labels."""
        shape = (len(self.profiles.complete), len(self.times))
        table = {"time": np.tile(self.times, len(self.profiles.frame))}
        for name, values in columns.items():
            known = np.where(self.withheld, np.nan, values)
            table[name] = self.profiles.for_every_row(known.reshape(shape)).ravel()
        return pd.DataFrame(table, self.profiles.frame.index.repeat(len(self.times)))
