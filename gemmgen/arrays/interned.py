"""The host's values of a table, in a form that a cache compares at once."""

from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np


@dataclass(frozen=True)
class Interned:
    """Equal values share one of these, so a key that holds it matches by identity.

    A table that is built again would otherwise be read in full at each call.
    """

    data: bytes

    @staticmethod
    def of(values: np.ndarray) -> "Interned":
        data = values.tobytes()
        return _living.setdefault(data, Interned(data))

    @property
    def values(self) -> np.ndarray:
        return np.frombuffer(self.data, np.int64)


_living: WeakValueDictionary[bytes, Interned] = WeakValueDictionary()
