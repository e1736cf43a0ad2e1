from dataclasses import dataclass, replace
from typing import Annotated, Literal, TypeAlias

from lowtide_core.data.datasets import CUSTOM, DATASETS, MAX_CLASSES, MAX_TOKENS
from lowtide_core.data.examples import DatasetInfo, Input, Scale, Shape, Task
from lowtide_core.errors import Refused, require
from lowtide_core.file_ref import DataPath, FileRef
from lowtide_core.hub import ModelOrName

DEFAULT_HELD_OUT = 0.2
_MAX_STAGES = 1000


DatasetOrName: TypeAlias = Annotated[str, FileRef(lambda text: False if text in DATASETS.built_in() else None)]


@dataclass(frozen=True)
class Feature:
    """A column as inputs: a number as it is, categories one-hot, and a time as its place in the day and the week."""

    name: str
    categories: tuple[str, ...] = ()
    is_time: bool = False

    @property
    def width(self) -> int:
        return len(self.categories) or (4 if self.is_time else 1)


@dataclass(frozen=True)
class Data:
    """The experiment's `[data]` table."""

    dataset: DatasetOrName = "sample"
    dir: DataPath | None = None
    partition: Literal["iid", "labels", "dirichlet", "local"] = "iid"
    labels_per_device: int = 2
    alpha: float = 0.5  # Dirichlet concentration: the lower, the fewer labels a device has
    samples_per_device: int | None = None  # default: the training set in equal parts
    validation: float = 0.0  # share of the training set that is set aside for validation
    held_out: float | None = None  # share that is kept for evaluation where there is no test set
    shape: tuple[int, ...] = ()  # of one sample; default: as the files have it
    classes: int | None = None  # default: as many as the files have
    class_names: tuple[str, ...] = ()  # in the order of the model's outputs; default: the files' names, sorted
    stages: tuple[DatasetOrName, ...] = ()  # continual learning: one data set after another, in place of `dataset`
    stage_rounds: tuple[int, ...] = (10,)  # of each stage; the last number repeats
    task: Task | None = None  # default: as the loss and the labels suggest. Once inferred, None is classification
    inputs: tuple[Input, ...] = ()  # where they are not one array of floats or bytes; default: as the files have them
    target: tuple[str, ...] = ()  # a table's columns to predict
    features: tuple[str, ...] = ()  # its columns to predict from; default: all but times and ids
    device_column: str | None = None  # its column that says which device a row belongs to
    missing: Literal["refuse", "skip", "fill"] = "refuse"  # what becomes of a row with a missing value
    window: int | None = None  # for a forecast: the rows that an example looks back on
    horizon: int = 1  # the rows after those, whose targets it predicts
    encoding: tuple[Feature, ...] = ()  # of the features; default: as the coordinator's tables suggest
    input_scale: Scale | None = None  # of the encoded features; default: that of the coordinator's tables
    target_scale: Scale | None = None  # of a regression's targets; likewise
    text: str | None = None  # the column that holds text
    tokenizer: ModelOrName | None = None  # default: the pretrained model's
    max_length: int = 128  # tokens in an example of text

    def __post_init__(self) -> None:
        require(self.labels_per_device >= 1, "labels_per_device must be at least 1.")
        require(self.window is None or self.window >= 1, "window must be at least 1.")
        require(self.horizon >= 1, "horizon must be at least 1.")
        require(self.window or self.horizon == 1, "horizon needs a window: the number of rows to forecast from.")
        require(not (self.window and self.text), "window is for a series of numbers, not for text. Leave one out.")
        require(len(set(self.target)) == len(self.target), "target has a column twice.")
        require(self.max_length >= 2, "max_length must be at least 2.")
        require(self.alpha > 0, "alpha must be above 0.")
        require(self.samples_per_device is None or self.samples_per_device >= 1, "samples_per_device is below 1.")
        require(0 <= self.validation < 1, "validation is a share: at least 0 and below 1.")
        require(self.held_out is None or 0 < self.held_out < 1, "held_out is a share: above 0 and below 1.")
        require(all(side >= 1 for side in self.shape), "shape takes sizes of at least 1, such as [3, 64, 64].")
        most = MAX_TOKENS if self.task == "tokens" else MAX_CLASSES
        require(self.classes is None or 1 <= self.classes <= most, f"classes must be from 1 to {most}.")
        require(len(set(self.class_names)) == len(self.class_names), "class_names has a name twice.")
        if self.class_names and self.classes not in (None, len(self.class_names)):
            raise Refused(f"classes is {self.classes}, but class_names has {len(self.class_names)}. Leave classes out.")
        require(not self.stages or self.dataset == Data.dataset, "stages lists every stage's data. Leave dataset out.")
        require(len(self.stages) <= _MAX_STAGES, f"stages is over the limit of {_MAX_STAGES}.")
        require(self.stage_rounds and min(self.stage_rounds) >= 1, "stage_rounds must be at least 1.")
        if len(self.stage_rounds) > len(self.datasets):
            raise Refused(f"stage_rounds has {len(self.stage_rounds)} numbers for {len(self.stages)} stages.")

    @property
    def datasets(self) -> tuple[str, ...]:
        """One for each stage."""
        return self.stages or (self.dataset,)

    @property
    def is_built_in(self) -> bool:
        return self.partition != "local" and all(name in DATASETS.built_in() for name in self.datasets)

    def info(self, shape: Shape, classes: int) -> DatasetInfo:
        """What a party without the data knows of it, given the model's dimensions."""
        task = self.task or "classification"
        label_shape = (classes,) if task == "regression" else ()
        return DatasetInfo(shape, classes, 0, self.inputs or (Input("", shape),), task, label_shape, self.target_scale)

    def stage_of(self, round: int) -> int:
        """From 0, which is also the only stage of a run without any. The last stage lasts to the end."""
        return sum(round >= self.first_round(stage) for stage in range(1, len(self.stages)))

    def first_round(self, stage: int) -> int:
        return sum(self.stage_rounds[:stage]) + max(0, stage - len(self.stage_rounds)) * self.stage_rounds[-1]

    def check_rounds(self, rounds: int) -> None:
        start = self.first_round(max(0, len(self.stages) - 1))
        require(
            start < rounds,
            f"The last of data.stages would begin after {start} rounds, and the run has {rounds}. "
            "Raise rounds, or lower data.stage_rounds.",
        )

    def for_devices(self) -> "Data":
        """With no path, and no name that could load code."""
        tokenizer = self.tokenizer if self.tokenizer in (None, "bytes") else CUSTOM
        return replace(self if self.is_built_in else self.read_from(CUSTOM), dir=None, tokenizer=tokenizer)

    def read_from(self, place: str) -> "Data":
        return replace(self, stages=(place,) * len(self.stages)) if self.stages else replace(self, dataset=place)
