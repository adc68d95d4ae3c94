"""What a config leaves in doubt."""

import re

from attnc.configs.reading import Config, shown

# A test compares each of these types' specs with what transformers' code does.
CHECKED = (
    *("bloom", "cohere2", "deepseek_v3", "deepseek_v32", "gemma", "gemma2", "gemma3_text"),
    *("gemma4_text", "gpt2", "gpt_neox", "gpt_oss", "granite", "llama", "llama4_text"),
    *("mimo_v2_flash", "mistral", "mixtral", "olmo3", "phi3", "qwen2", "qwen3", "qwen3_moe"),
)
_ABOUT_ATTENTION = re.compile(r"att(n|ention)|window|sink|alibi|head|softmax|(^|_)(kv|index)_")
# Projections, dropout, and what a model does to queries and values before attention.
_OUTSIDE_THE_KERNEL = re.compile(
    r"drop|^_|^linear_|^mamba_|^output_attentions$|^attention_(bias|value_scale|k_eq_v)$"
    r"|^attn_(scale|temperature_tuning)$|^parallel_attn$"
)


def doubts(config: Config) -> list[str]:
    """Call it last: a setting is understood if something has asked for it."""
    notes = []
    if not config.has_defaults:
        notes.append(
            "transformers is not installed or does not know this model, "
            "so a setting that the file leaves out counts as off"
        )
    if config.model_type not in CHECKED:
        notes.append(
            f"attnc does not know the code of {shown(config.model_type)}; "
            "a sink, a scale or a bias that only the code has is missing here"
        )
    elif config.has_images and config.model_type == "gemma4_text":
        notes.append("the masks are those of text; the tokens of an image may see each other")
    for name, value in config.settings.items():
        is_read = name in config.asked or _OUTSIDE_THE_KERNEL.search(name)
        if value and not is_read and _ABOUT_ATTENTION.search(name):
            notes.append(f"not understood, and left out: {shown(name)}: {shown(value)}")
    return notes
