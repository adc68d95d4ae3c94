"""From a Hugging Face model's config to a spec, for `attnc new`."""
