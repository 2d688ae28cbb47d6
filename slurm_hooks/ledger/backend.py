"""What a ledger needs of the place where it is kept."""

from __future__ import annotations

from typing import Any, Protocol

Record = dict[str, Any]


class Backend(Protocol):
    """Records by kind and key. Every method can hang, so hooks call them in a child."""

    location: str
    shared: bool  # whether other nodes see it

    def create(self, kind: str, key: str, record: Record) -> bool:
        """Store a record if the key is free, and say whether it was. Of many callers, one wins."""

    def put(self, kind: str, key: str, record: Record) -> None: ...

    def get(self, kind: str, key: str) -> Record | None:
        """Raises ValueError for a damaged record."""

    def keys(self, kind: str) -> list[str]:
        """In ascending order."""

    def delete(self, kind: str, key: str) -> None: ...
