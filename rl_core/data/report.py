"""Reports what dataset preparation found. The terminal, the manifest and MLflow all show this report."""

from collections.abc import Iterator

from pydantic import BaseModel

NO_ENVIRONMENT = ""
"""The environment of a set whose rows bring their own replies."""


class DatasetReport(BaseModel, frozen=True):
    """Describes one set of prompts: where it came from, and what became of its rows."""

    name: str
    split: str
    rows: int
    """The number of rows in use, after leaving out, splitting and repeating."""
    source: str
    content_hash: str
    environment: str
    rows_read: int
    left_out: dict[str, int]
    """The number of rows left out for each reason."""
    first_left_out: dict[str, int]
    """For each reason, the first line that it applied to."""
    prompt_tokens: dict[str, int]
    """The minimum, median and maximum. Empty if the prompts were not tokenised. Stored replies count too."""
    also_in_train: int
    """The number of validation prompts that a training set has too."""
    remarks: dict[str, int] = {}
    """Warnings about rows that are in use, each with the number of rows that it applies to."""
    first_remarks: dict[str, int] = {}
    """For each warning, the first line that it applies to."""
    revision: str | None = None
    """The commit of a dataset from the hub."""
    rows_hash: str | None = None
    """A hash of the lines that are in use."""
    images: int = 0
    """The number of images in the rows that were read, repeats included."""
    image_files_hash: str | None = None
    """A hash of the files that rows name as their images."""
    prompt_files_hash: str | None = None
    """A hash of the `prompt_file` and the `system_prompt_file`, if there is one."""

    def metrics(self) -> dict[str, float]:
        counts = {"rows": self.rows, "rows_read": self.rows_read, "rows_left_out": sum(self.left_out.values())}
        counts |= {f"left_out/{reason}": count for reason, count in self.left_out.items()}
        counts |= {f"prompt_tokens/{name}": value for name, value in self.prompt_tokens.items()}
        if self.split == "validation":
            counts["also_in_train"] = self.also_in_train
        return {f"data/{self.split}/{self.name}/{name}": value for name, value in counts.items()}

    def summary(self) -> str:
        what = "conversations" if self.environment == NO_ENVIRONMENT else "prompts"
        lengths = ", {} of {min} to {max} tokens".format(what, **self.prompt_tokens) if self.prompt_tokens else ""
        images = f", {self.images:,} images" if self.images else ""
        return f"{self.split} set {self.name}: {self.rows:,} rows in use of {self.rows_read:,} read{images}{lengths}"

    def warnings(self) -> Iterator[str]:
        for reason, count in self.left_out.items():
            first = self.first_left_out[reason]
            yield f"{self.source}: {count:,} rows are left out ({reason.replace('_', ' ')}), the first at line {first}."
        for remark, count in self.remarks.items():
            others = f" and {count - 1:,} more" if count > 1 else ""
            yield f"{self.source}, line {self.first_remarks[remark]}{others}: {remark}"
        if self.also_in_train:
            yield f"{self.also_in_train:,} of the {self.rows:,} validation prompts in {self.source} are trained on."
