"""What `--additional-config` says to attnc."""

from typing import Any

from attnc.call import dispatch
from attnc.dsl.errors import InputError

INDEXER, _TARGET = "attnc_indexer", "attnc_target"


def target_of(config: Any) -> str:
    target: str = _given(config).get(_TARGET, dispatch.AUTO)
    dispatch.named(target)  # a wrong name fails before the weights load
    return target


def wants_indexer(config: Any) -> bool:
    if not isinstance(wish := _given(config).get(INDEXER, False), bool):
        raise InputError(f"`{INDEXER}`: expected true or false, got {wish!r}")
    return wish


def _given(config: Any) -> dict[str, Any]:
    given = config.additional_config if isinstance(config.additional_config, dict) else {}
    for name in given:
        if name.startswith("attnc") and name not in (INDEXER, _TARGET):
            raise InputError(f"there is no setting `{name}`; attnc has `{_TARGET}` and `{INDEXER}`")
    return given
