"""One call of `fit`, as the code for each kind of model receives it."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from regraft.core.budget import Budget
from regraft.core.files import PathLike
from regraft.core.keywords import ClassWeight
from regraft.core.run_folder import RunFolder, claimed_run
from regraft.data.sources import Data
from regraft.data.tables.columns import Columns
from regraft.tasks.task import LabelledData


@dataclass(frozen=True, eq=False, kw_only=True)
class FitRequest:
    task: str | None  # as the user has named it
    source: LabelledData
    test: Data
    unlabelled: Data
    groups: Iterable[object] | None = None
    class_weight: ClassWeight | None = None
    pinned: Mapping[str, Any]  # the settings that the user gave, already checked
    budget: Budget | None
    out: PathLike | None
    resume: bool
    overwrite: bool
    recipe: PathLike | None

    def claim_out(self, encoder: str) -> AbstractContextManager[RunFolder | None]:
        inputs = [self.source.data, self.source.labels, self.test, self.unlabelled, self.recipe, encoder]
        return claimed_run(self.out, resume=self.resume, overwrite=self.overwrite, inputs=inputs)

    @property
    def test_source(self) -> LabelledData:
        columns = self.source.columns
        return LabelledData(self.test, columns=Columns(columns.image, columns.label))
