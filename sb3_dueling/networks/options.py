"""The keys that ``policy_kwargs`` takes in addition to ``DQNPolicy``'s."""

import math
from dataclasses import dataclass, fields
from numbers import Integral, Real

AGGREGATIONS = ("mean", "max")
_MAX_BIN_COUNT = 1000


@dataclass(frozen=True)
class NetworkOptions:
    """
    An option that defaults to None is on with SB3's own extractors, and off with a custom one, which may be pretrained.

    :param dueling: False gives DQN's head
    :param aggregation: Whether the ``"mean"`` or the ``"max"`` of the advantages is subtracted
    :param separate_streams: The paper's network: V and A each have their own hidden layers
    :param layer_norm: Whether each hidden dense layer is followed by ``LayerNorm``
    :param centre_images: Whether a fixed background, fitted to the warm-up frames, is subtracted from images
    :param blank_rows: Rows at the top of a centered image that the network does not see, such as a scoreboard
    :param standardise: Whether each feature of a vector, or channel of a grid, is scaled by its statistics in training
    :param scale_values: Whether the network works in units of the root mean square of the nonzero rewards
    :param small_cnn: Whether images and grids that ``NatureCNN`` cannot take get ``SmallCNN``
    :param he_init: Whether ``NatureCNN`` starts from He's initialization rather than torch's
    :param histogram_bins: If not 0, each Q-value is the mean of a histogram, and the loss is its cross-entropy
    :param histogram_limit: The histogram spans this far on each side of 0, in units of the value scale
    """

    dueling: bool = True
    aggregation: str = "mean"
    separate_streams: bool = False
    layer_norm: bool = False
    centre_images: bool | None = None
    blank_rows: int = 0
    standardise: bool | None = None
    scale_values: bool = True
    small_cnn: bool = True
    he_init: bool = True
    histogram_bins: int = 0
    histogram_limit: float = 10.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(field.default, bool | None) and value not in (True, False, field.default):
                raise ValueError(f"{field.name} must be True or False, got {value!r}.")
        if self.aggregation not in AGGREGATIONS:
            raise ValueError(f"aggregation must be one of {AGGREGATIONS}, got {self.aggregation!r}.")
        if not isinstance(self.blank_rows, Integral) or self.blank_rows < 0:
            raise ValueError(f"blank_rows must be an integer >= 0, got {self.blank_rows!r}.")
        if self.separate_streams and not self.dueling:
            raise ValueError("separate_streams=True requires dueling=True.")
        if not isinstance(bins := self.histogram_bins, Integral) or bins == 1 or not 0 <= bins <= _MAX_BIN_COUNT:
            raise ValueError(f"histogram_bins must be 0, or an integer from 2 to {_MAX_BIN_COUNT:,}, got {bins!r}.")
        if not (isinstance(self.histogram_limit, Real) and 0 < self.histogram_limit < math.inf):
            raise ValueError(f"histogram_limit must be a finite number > 0, got {self.histogram_limit!r}.")
