"""What `--additional-config` says to attnc."""

from typing import Any

from attnc.call import dispatch
from attnc.dsl.errors import InputError

INDEXER, _PREFIXES, _TARGET = "attnc_indexer", "attnc_shared_prefixes", "attnc_target"
_NAMES = INDEXER, _PREFIXES, _TARGET


def target_of(config: Any) -> str:
    target: str = _given(config).get(_TARGET, dispatch.AUTO)
    dispatch.named(target)  # a wrong name fails before the weights load
    return target


def wants_indexer(config: Any) -> bool:
    return _flag(config, INDEXER)


def shares_prefixes(config: Any) -> bool:
    """Only prefix caching gives requests the same blocks."""
    return _flag(config, _PREFIXES) and bool(config.cache_config.enable_prefix_caching)


def _flag(config: Any, name: str) -> bool:
    if not isinstance(wish := _given(config).get(name, False), bool):
        raise InputError(f"`{name}`: expected true or false, got {wish!r}")
    return wish


def _given(config: Any) -> dict[str, Any]:
    given = config.additional_config if isinstance(config.additional_config, dict) else {}
    for name in given:
        if name.startswith("attnc") and name not in _NAMES:
            known = ", ".join(f"`{each}`" for each in _NAMES)
            raise InputError(f"there is no setting `{name}`; attnc has {known}")
    return given
