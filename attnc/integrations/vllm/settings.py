"""What `--additional-config` says to attnc."""

from typing import Any

from attnc.call import dispatch


def setting(config: Any, name: str, default: Any) -> Any:
    given = config.additional_config
    return given.get(name, default) if isinstance(given, dict) else default


def target_of(config: Any) -> str:
    target: str = setting(config, "attnc_target", dispatch.AUTO)
    dispatch.named(target)  # a wrong name fails before the weights load
    return target
