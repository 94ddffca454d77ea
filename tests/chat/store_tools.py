"""A tool class whose hints have fields and choices. A worker imports this file, so it imports little."""

from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Literal


@dataclass
class Place:
    shelf_no: int
    title: str


@dataclass
class Crate:
    inner_crates: list["Crate"]


@dataclass
class Parcel:
    weight_in_grams: float
    name_of_the_sender: str
    name_of_the_receiver: str


class Mode(Enum):
    GENTLE = "gently"
    ROUGH = "roughly"


class Floor(IntEnum):
    LOW = 701
    HIGH = 702


class Store:
    def __init__(self, row):
        self.row = row

    def put(
        self,
        place: Place,
        mode: Mode,
        parcels: list[Parcel],
        crate: Crate,
        kind: Literal["only_kind"],
        floor: Floor = Floor.LOW,
        count: int | None = None,
        side: Literal["leftward", "rightward"] | None = None,
    ):
        """Puts things away."""

    def reward(self, completion):
        return 1.0
