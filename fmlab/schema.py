"""The link between a stored JSON object and a Python class, so that renaming a field changes no file."""

from collections.abc import Mapping
from typing import Any


class Schema:
    """The keys of one stored object.

    Args:
        keys: Space-separated keys whose attribute has the same name.
        attributes: The attribute of each other key. A renamed field moves its key here.
    """

    def __init__(self, keys: str, **attributes: str) -> None:
        self.attributes = {key: key for key in keys.split()} | attributes

    def dump(self, value: Any) -> dict[str, Any]:
        return {key: getattr(value, attribute) for key, attribute in self.attributes.items()}

    def to_keys(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """`values` by stored key, not by attribute."""
        return {key: values[attribute] for key, attribute in self.attributes.items() if attribute in values}

    def to_attributes(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """The constructor's arguments. An absent key leaves its attribute to the default."""
        return {attribute: record[key] for key, attribute in self.attributes.items() if key in record}
