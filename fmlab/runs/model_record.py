"""All that a run or a saved file holds about a model, besides its tensors."""

from dataclasses import dataclass
from typing import Any

from fmlab.codecs import Codec, build_codec
from fmlab.conditioning import Context
from fmlab.config.settings import Settings
from fmlab.datasets import Dataset
from fmlab.runs import schema


@dataclass(frozen=True)
class DataRecord:
    """A Dataset without its rows. `source_data` is the record of its `Source`."""

    name: str
    source: str | None
    fingerprint: str
    classes: list[Any]
    units: Codec
    context: Context | None = None
    source_data: dict[str, Any] | None = None

    @staticmethod
    def of(data: Dataset) -> "DataRecord":
        source_data = data.source_data.to_record() if data.source_data else None
        return DataRecord(data.name, data.source, data.fingerprint, data.classes, data.units, data.context, source_data)


@dataclass(frozen=True)
class ModelRecord:
    settings: Settings
    data: DataRecord

    def to_json(self) -> dict[str, Any]:
        data = schema.DATA.dump(self.data) | {"codec": self.data.units.to_record()}
        if self.data.context:
            data["context"] = self.data.context.to_record()
        if self.data.source_data:
            data["source_data"] = self.data.source_data
        return {"settings": schema.SETTINGS.dump(self.settings), "data": data}

    @staticmethod
    def from_json(content: dict[str, Any]) -> "ModelRecord":
        stored = content["data"]
        data = DataRecord(
            **schema.DATA.to_attributes(stored),
            units=build_codec(stored["codec"]),
            context=Context.from_record(stored["context"]) if "context" in stored else None,
            source_data=stored.get("source_data"),
        )
        return ModelRecord(Settings(**schema.SETTINGS.to_attributes(content["settings"])), data)
