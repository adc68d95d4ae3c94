"""`attn_implementation="attnc"` for Hugging Face transformers."""

from functools import partial
from importlib.util import find_spec

from attnc.call import dispatch
from attnc.call.tracing import target_key
from attnc.dsl.errors import TargetError
from attnc.targets.base import Target

NAME = "attnc"


def register(target: str | Target = dispatch.AUTO) -> None:
    """Make the name known to transformers. A later call changes the target of every model."""
    dispatch.named(target)
    if find_spec("transformers") is None or find_spec("torch") is None:
        raise TargetError("this needs transformers and PyTorch: pip install 'attnc[transformers]'")
    from transformers import AttentionInterface, AttentionMaskInterface

    from attnc.integrations.transformers import loading, models
    from attnc.integrations.transformers.attention import attention
    from attnc.integrations.transformers.masks import describe_mask

    AttentionInterface.register(NAME, partial(attention, target_key(target)))
    AttentionMaskInterface.register(NAME, describe_mask)
    models.watch(NAME)
    loading.watch()
