"""The result of an update."""

from dataclasses import dataclass, field


@dataclass
class Summary:
    """What an update did."""

    images: int = 0  # in the index afterwards
    added: int = 0
    changed: int = 0
    renamed: int = 0
    removed: int = 0
    read: int = 0  # files decoded
    methods: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # path -> reason
    unsupported: dict[str, int] = field(default_factory=dict)  # suffix -> files not read
