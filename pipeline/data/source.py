"""The interface between a data source and the preprocess stage."""

from typing import Protocol

from pipeline.data.holdout import SplitConfig
from pipeline.formats.data_check import DataCheck
from pipeline.formats.packed_dataset import SplitStream
from pipeline.images.spec import FitMode, InputSpec


class DataSource(Protocol):
    """Labeled images that can be split and preprocessed: a directory or a published dataset."""

    classes: list[str]  # class names, in label order
    data_check: DataCheck  # complete once the streams of `create_streams` are consumed

    @property
    def default_fit_mode(self) -> FitMode:
        """The fit mode that `data.fit: auto` selects unless the recipe sets one."""

    def select_default_recipe(self, fit: FitMode | None) -> str:
        """Return the recipe name for `train.recipe: auto`; `fit` is None for `data.fit: auto`."""

    def create_streams(self, spec: InputSpec, split_config: SplitConfig) -> dict[str, SplitStream]:
        """Return the train, val and test streams, in that order, preprocessed to `spec`."""
